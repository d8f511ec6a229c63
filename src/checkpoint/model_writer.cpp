#include "checkpoint/model_writer.h"

#include <algorithm>
#include <iomanip>
#include <nlohmann/json.hpp>
#include <numeric>
#include <utility>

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
  const bool is_factor = tensor.ends_with(".lora_A.weight") || tensor.ends_with(".lora_B.weight") ||
                         tensor.ends_with(".lora_magnitude_vector");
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
  std::vector<TensorSpec> held;  // by the last file
  int64_t room = format_.shard_bytes;
  const auto end_file = [&] {
    // The widest come first, so that all are aligned.
    std::vector<std::size_t> order(held.size());
    std::iota(order.begin(), order.end(), 0);
    std::ranges::stable_sort(order, std::greater{},
                             [&](std::size_t i) { return size_of(held[i].dtype); });
    std::vector<TensorSpec> sorted;
    sorted.reserve(held.size());
    for (const std::size_t i : order) sorted.push_back(std::move(held[i]));
    held = {};
    SafetensorsLayout layout = lay_out(sorted);
    const std::size_t first = places_.size();
    places_.resize(first + order.size());
    for (std::size_t i = 0; i < order.size(); ++i)
      places_[first + order[i]] = {headers_.size(), layout.offsets[i]};
    headers_.push_back(std::move(layout.header));
    room = format_.shard_bytes;
  };
  for (TensorSpec& whole : std::exchange(tensors, {})) {
    const std::vector<std::string> parts = format_.experts.parts_of(whole.name, whole.shape);
    TensorSpec part{.shape = ExpertFiles::shape_of_part(
                        ExpertFiles::stored_shape(whole.name, whole.shape), parts.size()),
                    .dtype = dtype_of(whole.name, format_)};
    wholes_[std::move(whole.name)] = {part.dtype, whole.shape.empty() ? 1 : whole.shape.front(),
                                      whole.width(), part.bytes(), places_.size() + held.size()};
    for (const std::string& name : parts) {
      if (part.bytes() > room && !held.empty()) end_file();
      room -= part.bytes();
      total_bytes_ += part.bytes();
      total_parameters_ += part.bytes() / size_of(part.dtype);
      held.emplace_back(part).name = name;
    }
  }
  if (!held.empty()) end_file();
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
  for (const auto& [tensor, whole] : wholes_) {
    std::size_t place = whole.first_part;
    for (const std::string& part : format_.experts.parts_of(tensor, {whole.height}))
      index["weight_map"][part] = name_of_file(places_[place++].file);
  }
  write_new(cat(folder_, "/", format_.stem, ".safetensors.index.json"), index.dump(2) + "\n");
}

void ModelWriter::write(const std::string& tensor, const Range& range, float* values) {
  const Whole& whole = wholes_.at(tensor);
  if (whole.dtype == DType::F16 && has_infinite_half(values, range.count)) {
    throw Error(cat(tensor,
                    " has grown beyond the range of float16, so it cannot be saved as that; "
                    "lower learning_rate, or set save_dtype to float32"));
  }
  round_stochastically(values, range, whole.width, whole.dtype,
                       RandomKey(format_.seed, RandomUse::Rounding).with(tensor));
  const auto* bytes = reinterpret_cast<const std::byte*>(values);
  const int64_t size = size_of(whole.dtype);
  range.for_stretches(whole.width, [&](int64_t first, int64_t done, int64_t count) {
    Range{first * size, count * size}.for_rows(
        whole.part_bytes, [&](int64_t part, int64_t from, int64_t before, int64_t taken) {
          const Place& place = places_.at(whole.first_part + index_of(part));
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
