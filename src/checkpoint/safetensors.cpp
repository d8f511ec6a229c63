#include "checkpoint/safetensors.h"

#include <algorithm>
#include <bit>
#include <filesystem>
#include <nlohmann/json.hpp>

#include "checkpoint/json_limit.h"
#include "core/text.h"
#include "trimtab/error.h"

namespace trimtab {
namespace {

using nlohmann::json;

static_assert(std::endian::native == std::endian::little, "safetensors is little-endian");

constexpr int64_t kLengthBytes = 8;
constexpr int64_t kLargestHeader = 100'000'000;

[[noreturn]] void reject(const File& file, const std::string& problem) {
  throw InputError(cat(file.path(), " ", problem, "; download or copy it again"));
}

File open_regular(const std::string& path) {
  std::error_code error;
  const auto status = std::filesystem::status(path, error);
  if (exists(status) && !is_regular_file(status))
    throw InputError(cat(path, " is not a file; download or copy it again"));
  return File::open(path);
}

json read_header(const File& file, int64_t& data_start) {
  int64_t length = 0;
  if (file.size() < kLengthBytes) reject(file, cat("is truncated: it has ", file.size(), " bytes"));
  file.read(0, &length, kLengthBytes);
  if (length < 2 || length > kLargestHeader) {
    reject(file, "is not a safetensors file (a clone without Git LFS holds only pointers)");
  }
  data_start = kLengthBytes + length;
  if (data_start > file.size()) reject(file, "is truncated: it ends inside its header");
  std::string text(static_cast<std::size_t>(length), ' ');
  file.read(kLengthBytes, text.data(), length);
  if (has_too_many_values(text)) reject(file, "is damaged: its header holds too many values");
  json header = json::parse(text, nullptr, /*allow_exceptions=*/false);
  if (!header.is_object()) reject(file, "is damaged: its header is not a JSON object");
  return header;
}

/// The field as a list of whole numbers from 0 to 2^62, if it is one.
std::optional<std::vector<int64_t>> sizes(const json& entry, const char* key) {
  const auto list = entry.find(key);
  const auto is_size = [](const json& item) {
    return item.is_number_unsigned() && item.get<std::uint64_t>() >> 62U == 0;
  };
  if (list == entry.end() || !list->is_array() || !std::all_of(list->begin(), list->end(), is_size))
    return {};
  return list->get<std::vector<int64_t>>();
}

/// -1 if the product overflows.
int64_t bytes_of(const std::vector<int64_t>& shape, DType dtype) {
  int64_t bytes = size_of(dtype);
  for (const int64_t size : shape) {
    if (__builtin_mul_overflow(bytes, size, &bytes)) return -1;
  }
  return bytes;
}

}  // namespace

SafetensorsReader::SafetensorsReader(const std::string& path) : file_(open_regular(path)) {
  const json header = read_header(file_, data_start_);
  std::vector<std::pair<int64_t, int64_t>> ranges;
  for (const auto& [name, entry] : header.items()) {
    if (name == "__metadata__") continue;
    const auto shape = sizes(entry, "shape");
    const auto range = sizes(entry, "data_offsets");
    if (!shape || !range || range->size() != 2 || range->front() > range->back() ||
        !entry.contains("dtype") || !entry["dtype"].is_string()) {
      reject(file_, cat("is damaged: the entry of ", name, " is malformed"));
    }
    TensorEntry tensor{entry["dtype"].get<std::string>(),
                       {},
                       *shape,
                       data_start_ + range->front(),
                       range->back() - range->front()};
    for (const DType dtype : {DType::F32, DType::BF16, DType::F16}) {
      if (tensor.dtype_name == name_of(dtype)) tensor.dtype = dtype;
    }
    if (tensor.dtype && bytes_of(tensor.shape, *tensor.dtype) != range->back() - range->front()) {
      reject(file_, cat("is damaged: the bytes of ", name, " do not match its shape"));
    }
    ranges.emplace_back(range->front(), range->back());
    tensors_.emplace(name, std::move(tensor));
  }

  std::ranges::sort(ranges);
  int64_t reached = 0;
  for (const auto& [begin, end] : ranges) {
    if (begin != reached) reject(file_, "is damaged: its tensors overlap or leave a gap");
    reached = end;
  }
  if (data_start_ + reached != file_.size()) {
    reject(file_,
           cat(data_start_ + reached > file_.size() ? "is truncated" : "is damaged", ": it has ",
               file_.size(), " bytes, but its header describes ", data_start_ + reached));
  }
}

int64_t TensorSpec::bytes() const { return bytes_of(shape, dtype); }

namespace {

/// `describe` gives a tensor's name and its entry.
SafetensorsLayout lay_out(const auto& tensors, const auto& describe) {
  json header = {{"__metadata__", {{"format", "pt"}}}};
  SafetensorsLayout layout;
  int64_t begin = 0;
  for (const auto& one : tensors) {
    const auto& [name, tensor] = describe(one);
    const int64_t end = begin + tensor.bytes;
    header[name] = {
        {"dtype", tensor.dtype_name}, {"shape", tensor.shape}, {"data_offsets", {begin, end}}};
    layout.offsets.push_back(begin);
    begin = end;
  }
  std::string text = header.dump();
  const int64_t length = round_up(std::ssize(text), 8);
  text.resize(static_cast<std::size_t>(length), ' ');
  layout.header = std::string(reinterpret_cast<const char*>(&length), kLengthBytes) + text;
  for (int64_t& offset : layout.offsets) offset += kLengthBytes + length;
  return layout;
}

}  // namespace

SafetensorsLayout lay_out(const std::vector<TensorSpec>& tensors) {
  return lay_out(tensors, [](const TensorSpec& tensor) {
    return std::pair(tensor.name, TensorEntry{.dtype_name = std::string(name_of(tensor.dtype)),
                                              .shape = tensor.shape,
                                              .bytes = tensor.bytes()});
  });
}

SafetensorsLayout lay_out(const std::vector<std::pair<std::string, TensorEntry>>& tensors) {
  return lay_out(tensors, std::identity{});
}

}  // namespace trimtab
