#include "checkpoint/model_writer.h"

#include <algorithm>
#include <iomanip>
#include <nlohmann/json.hpp>

#include "core/text.h"
#include "trimtab/error.h"

namespace trimtab {
namespace {

bool has_infinite_half(const Matrix& piece) {
  constexpr unsigned kExponent = 0x7C00;
  const std::uint16_t* bits = piece.row<std::uint16_t>(0);
  return std::any_of(bits, bits + piece.cols,
                     [](unsigned half) { return (half & kExponent) == kExponent; });
}

void write_new(const std::string& path, const std::string& text) {
  const File file = File::create(path);
  file.write(0, text.data(), std::ssize(text));
  file.sync();
}

}  // namespace

ModelWriter::ModelWriter(std::string folder, std::vector<TensorSpec> tensors, ModelFormat format)
    : folder_(std::move(folder)), format_(std::move(format)) {
  std::vector<std::vector<TensorSpec>> files;
  int64_t room = -1;
  for (TensorSpec& tensor : tensors) {
    tensor.dtype = format_.dtype;
    if (tensor.bytes() > room) {
      files.emplace_back();
      room = format_.shard_bytes;
    }
    room -= tensor.bytes();
    total_bytes_ += tensor.bytes();
    files.back().push_back(std::move(tensor));
  }
  for (const std::vector<TensorSpec>& held : files) {
    SafetensorsLayout layout = lay_out(held);
    for (std::size_t i = 0; i < held.size(); ++i)
      places_[held[i].name] = {headers_.size(), layout.offsets[i], held[i].width()};
    headers_.push_back(std::move(layout.header));
  }
}

std::string ModelWriter::name_of_file(std::size_t file) const {
  if (headers_.size() == 1) return format_.stem + ".safetensors";
  return cat(std::setfill('0'), format_.stem, "-", std::setw(5), file + 1, "-of-", std::setw(5),
             headers_.size(), ".safetensors");
}

std::string ModelWriter::path_of(std::size_t file) const {
  return cat(folder_, "/", name_of_file(file));
}

void ModelWriter::create() const {
  for (std::size_t file = 0; file < headers_.size(); ++file)
    write_new(path_of(file), headers_[file]);
  if (headers_.size() == 1) return;
  nlohmann::json index = {{"metadata",
                           {{"total_size", total_bytes_},
                            {"total_parameters", total_bytes_ / size_of(format_.dtype)}}}};
  for (const auto& [tensor, place] : places_)
    index["weight_map"][tensor] = name_of_file(place.file);
  write_new(cat(folder_, "/", format_.stem, ".safetensors.index.json"), index.dump(2) + "\n");
}

void ModelWriter::write(const std::string& tensor, const Range& range, const Matrix& values) {
  if (values.dtype == DType::F16 && has_infinite_half(values)) {
    throw Error(cat(tensor,
                    " has grown beyond the range of float16, so it cannot be saved as that; "
                    "lower learning_rate, or set save_dtype to float32"));
  }
  const Place& place = places_.at(tensor);
  if (const std::string path = path_of(place.file); !open_ || open_->path() != path)
    open_ = std::make_unique<File>(File::update(path));
  const int64_t size = size_of(values.dtype);
  range.for_stretches(place.width, [&](int64_t first, int64_t done, int64_t count) {
    open_->write_through(place.offset + first * size, values.block(0, 1, done, count).data,
                         count * size);
  });
}

void ModelWriter::finish() {
  open_.reset();
  for (std::size_t file = 0; file < headers_.size(); ++file) File::update(path_of(file)).sync();
}

}  // namespace trimtab
