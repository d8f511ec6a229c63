#include "checkpoint/model_writer.h"

#include <algorithm>
#include <iomanip>
#include <nlohmann/json.hpp>
#include <numeric>

#include "checkpoint/rounding.h"
#include "core/text.h"
#include "trimtab/error.h"

namespace trimtab {
namespace {

bool has_infinite_half(const float* values, int64_t count) {
  constexpr float kRoundsToInfinity = 65520;
  return std::any_of(values, values + count,
                     [](float value) { return !(std::abs(value) < kRoundsToInfinity); });
}

DType dtype_of(const std::string& tensor, const ModelFormat& format) {
  // The logarithm of a delta rule's rate of decay, which is published in fp32 beside any dtype.
  if (tensor.ends_with(".A_log")) return DType::F32;
  const bool is_factor = tensor.ends_with(".lora_A.weight") || tensor.ends_with(".lora_B.weight");
  return is_factor ? format.dtype : format.base_dtype.value_or(format.dtype);
}

void write_new(const std::string& path, const std::string& text) {
  const File file = File::create(path);
  file.write(0, text.data(), std::ssize(text));
  file.sync();
}

}  // namespace

ModelWriter::ModelWriter(std::string folder, std::vector<TensorSpec> tensors, ModelFormat format)
    : folder_(std::move(folder)), format_(std::move(format)) {
  std::vector<TensorSpec> stored;
  for (TensorSpec& whole : tensors) {
    whole.dtype = dtype_of(whole.name, format_);
    const std::vector<std::string> parts = format_.experts.parts_of(whole.name, whole.shape);
    const std::vector<int64_t> shape = ExpertFiles::stored_shape(whole.name, whole.shape);
    for (const std::string& part : parts)
      stored.push_back({part, ExpertFiles::shape_of_part(shape, parts.size()), whole.dtype});
    wholes_[whole.name] = {whole, parts};
  }
  std::vector<std::vector<TensorSpec>> files;
  int64_t room = -1;
  for (TensorSpec& tensor : stored) {
    if (tensor.bytes() > room) {
      files.emplace_back();
      room = format_.shard_bytes;
    }
    room -= tensor.bytes();
    total_bytes_ += tensor.bytes();
    total_parameters_ += tensor.bytes() / size_of(tensor.dtype);
    files.back().push_back(std::move(tensor));
  }
  for (std::vector<TensorSpec>& held : files) {
    // The widest come first, so that all are aligned.
    std::ranges::stable_sort(held, std::greater{},
                             [](const TensorSpec& one) { return size_of(one.dtype); });
    SafetensorsLayout layout = lay_out(held);
    for (std::size_t i = 0; i < held.size(); ++i)
      places_[held[i].name] = {headers_.size(), layout.offsets[i]};
    headers_.push_back(std::move(layout.header));
  }
}

std::size_t ModelWriter::files() const {
  return headers_.size() + (format_.unchanged.empty() ? 0 : 1);
}

std::string ModelWriter::name_of_file(std::size_t file) const {
  if (files() == 1) return format_.stem + ".safetensors";
  return cat(std::setfill('0'), format_.stem, "-", std::setw(5), file + 1, "-of-", std::setw(5),
             files(), ".safetensors");
}

std::string ModelWriter::path_of(std::size_t file) const {
  return cat(folder_, "/", name_of_file(file));
}

void ModelWriter::create() const {
  for (std::size_t file = 0; file < headers_.size(); ++file)
    write_new(path_of(file), headers_[file]);
  if (files() == 1) return;
  if (!format_.unchanged.empty()) write_unchanged(path_of(headers_.size()), format_.unchanged);
  nlohmann::json index;
  int64_t parameters = total_parameters_;
  for (const auto& [tensor, entry, file] : format_.unchanged) {
    index["weight_map"][tensor] = name_of_file(headers_.size());
    parameters +=
        std::reduce(entry.shape.begin(), entry.shape.end(), int64_t{1}, std::multiplies{});
  }
  index["metadata"] = {{"total_size", total_bytes_ + bytes_of(format_.unchanged)},
                       {"total_parameters", parameters}};
  for (const auto& [tensor, place] : places_)
    index["weight_map"][tensor] = name_of_file(place.file);
  write_new(cat(folder_, "/", format_.stem, ".safetensors.index.json"), index.dump(2) + "\n");
}

void ModelWriter::write(const std::string& tensor, const Range& range, float* values) {
  const Whole& whole = wholes_.at(tensor);
  const TensorSpec& spec = whole.spec;
  if (spec.dtype == DType::F16 && has_infinite_half(values, range.count)) {
    throw Error(cat(tensor,
                    " has grown beyond the range of float16, so it cannot be saved as that; "
                    "lower learning_rate, or set save_dtype to float32"));
  }
  round_stochastically(values, range, spec.width(), spec.dtype,
                       RandomKey(format_.seed, RandomUse::Rounding).with(tensor));
  const auto* bytes = reinterpret_cast<const std::byte*>(values);
  const int64_t size = size_of(spec.dtype);
  range.for_stretches(spec.width(), [&](int64_t first, int64_t done, int64_t count) {
    Range{first * size, count * size}.for_rows(
        spec.bytes() / std::ssize(whole.parts),
        [&](int64_t part, int64_t from, int64_t before, int64_t taken) {
          const Place& place = places_.at(whole.parts[index_of(part)]);
          if (!open_ || open_file_ != place.file)
            open_ = std::make_unique<File>(File::update(path_of(open_file_ = place.file)));
          open_->write_through(place.offset + from, bytes + done * size + before, taken);
        });
  });
}

void ModelWriter::finish() {
  open_.reset();
  for (std::size_t file = 0; file < headers_.size(); ++file) File::update(path_of(file)).sync();
}

}  // namespace trimtab
