#include "checkpoint/tensor_files.h"

#include <c10/util/BFloat16.h>
#include <c10/util/Half.h>

#include <algorithm>
#include <filesystem>
#include <numeric>

#include "core/text.h"
#include "model/expert_files.h"
#include "trimtab/error.h"

namespace trimtab {
namespace {

std::string shape_list(const std::vector<int64_t>& shape) {
  std::string text;
  for (const int64_t size : shape) text += cat(text.empty() ? "" : ", ", size);
  return cat("[", text, "]");
}

template <class T>
std::vector<float> read_as(const StoredTensor& tensor, int64_t first, int64_t count) {
  std::vector<T> stored(static_cast<std::size_t>(count));
  tensor.read({first, count}, stored.data());
  return {stored.begin(), stored.end()};
}

}  // namespace

void StoredTensor::read(const Range& range, void* data) const {
  if (checkpoint != nullptr) {
    checkpoint->read(kWeightsSlot, name, range, static_cast<float*>(data));
    return;
  }
  const int64_t bytes = size_of(dtype);
  range.for_stretches(width, [&](int64_t first, int64_t done, int64_t count) {
    std::byte* to = static_cast<std::byte*>(data) + done * bytes;
    if (parts.empty()) {
      file->read(offset + first * bytes, to, count * bytes);
      return;
    }
    Range{first, count}.for_rows(
        size / std::ssize(parts), [&](int64_t part, int64_t from, int64_t before, int64_t taken) {
          const auto [its_file, start] = parts[index_of(part)];
          its_file->read(start + from * bytes, to + before * bytes, taken * bytes);
        });
  });
}

std::vector<float> StoredTensor::floats(int64_t first, int64_t count) const {
  if (dtype == DType::BF16) return read_as<c10::BFloat16>(*this, first, count);
  if (dtype == DType::F16) return read_as<c10::Half>(*this, first, count);
  return read_as<float>(*this, first, count);
}

bool same_values(const StoredTensor& a, const StoredTensor& b) {
  constexpr int64_t kPiece = 16384;
  if (a.size != b.size) return false;
  for (int64_t first = 0; first < a.size; first += kPiece) {
    const int64_t count = std::min(kPiece, a.size - first);
    if (a.floats(first, count) != b.floats(first, count)) return false;
  }
  return true;
}

TensorFiles::TensorFiles(const std::vector<std::string>& paths) {
  if (paths.size() == 1 && std::filesystem::path(paths.front()).filename() == kManifestName) {
    checkpoint_ = std::make_unique<Checkpoint>(std::filesystem::path(paths.front()).parent_path());
    checkpoint_->verify_documents();
    for (const auto& [name, shape] : checkpoint_->manifest().tensors)
      owners_.emplace(name, nullptr);
    const std::vector<ListedFile>& documents = checkpoint_->manifest().documents;
    if (std::ranges::count(documents, kUnchangedName, &ListedFile::name) > 0)
      add_file(cat(checkpoint_->folder(), "/", kUnchangedName));
    return;
  }
  for (const std::string& path : paths) add_file(path);
}

void TensorFiles::add_file(const std::string& path) {
  const SafetensorsReader& reader = readers_.emplace_back(path);
  for (const auto& [name, entry] : reader.tensors()) {
    const auto [owner, added] = owners_.emplace(name, &reader);
    if (!added) {
      throw InputError(cat(name, " is in both ",
                           owner->second != nullptr ? owner->second->file().path() : "the state",
                           " and ", path, "; these shards do not belong together"));
    }
  }
}

bool TensorFiles::in_a_file(const std::string& name) const {
  return contains(name) && owners_.at(name) != nullptr;
}

UnchangedTensor TensorFiles::unchanged(const std::string& name, std::string as) const {
  return {std::move(as), owner_of(name).tensors().at(name), &owner_of(name).file()};
}

std::vector<std::string> TensorFiles::names() const {
  std::vector<std::string> names;
  names.reserve(owners_.size());
  for (const auto& [name, owner] : owners_) names.push_back(name);
  return names;
}

const SafetensorsReader& TensorFiles::owner_of(const std::string& name) const {
  if (in_a_file(name)) return *owners_.at(name);
  throw InputError(cat(name, " is missing from ",
                       checkpoint_ ? checkpoint_->folder() : readers_.front().file().path(),
                       readers_.size() > 1 ? " and the other shards" : "",
                       "; the weights are incomplete, or belong to another config"));
}

RawTensor TensorFiles::raw(const std::string& name, std::optional<int64_t> bytes) const {
  const File& file = owner_of(name).file();
  const TensorEntry& entry = owner_of(name).tensors().at(name);
  if (bytes && entry.bytes != *bytes) {
    throw InputError(cat(file.path(), ": ", name, " has ", entry.bytes,
                         " bytes, but the config implies ", *bytes,
                         "; the two belong to different models"));
  }
  return {&file, entry.offset, entry.bytes};
}

std::vector<int64_t> TensorFiles::shape_of(const std::string& name) const {
  if (!contains(name)) return {};
  return in_a_file(name) ? owner_of(name).tensors().at(name).shape
                         : checkpoint_->manifest().tensors.at(name);
}

const TensorEntry& TensorFiles::entry_of(const std::string& name,
                                         const std::vector<int64_t>& shape) const {
  const TensorEntry& entry = owner_of(name).tensors().at(name);
  if (entry.shape == shape) return entry;
  throw InputError(cat(owner_of(name).file().path(), ": ", name, " has the shape ",
                       shape_list(entry.shape), ", but the config implies ", shape_list(shape),
                       "; the two belong to different models"));
}

RawTensor TensorFiles::raw(const std::string& name, std::string_view dtype,
                           const std::vector<int64_t>& shape) const {
  const TensorEntry& entry = entry_of(name, shape);
  if (entry.dtype_name != dtype) {
    throw InputError(cat(owner_of(name).file().path(), ": ", name, " is stored as ",
                         entry.dtype_name, ", but its quantisation needs ", dtype));
  }
  return raw(name, std::reduce(shape.begin(), shape.end(), int64_t{1}, std::multiplies{}));
}

StoredTensor TensorFiles::joined(const std::vector<std::string>& parts,
                                 const std::vector<int64_t>& shape) const {
  const std::vector<int64_t> of_part = ExpertFiles::shape_of_part(shape, parts.size());
  StoredTensor whole = get(parts.front(), of_part);
  if (parts.size() == 1) return whole;
  whole.size *= std::ssize(parts);
  for (const std::string& name : parts) {
    const StoredTensor part = get(name, of_part);
    if (part.dtype != whole.dtype)
      throw InputError(cat(name, " has another dtype than ", parts.front(), "; save them alike"));
    whole.parts.emplace_back(part.file, part.offset);
  }
  return whole;
}

StoredTensor TensorFiles::get(const std::string& name, const std::vector<int64_t>& shape) const {
  int64_t size = 1;
  for (const int64_t extent : shape) size *= extent;
  if (checkpoint_ && !in_a_file(name)) {
    checkpoint_->require(name, shape);
    return {nullptr, DType::F32, 0, size, shape.back(), checkpoint_.get(), name};
  }
  const File& file = owner_of(name).file();
  const TensorEntry& entry = entry_of(name, ExpertFiles::stored_shape(name, shape));
  if (!entry.dtype) {
    throw InputError(cat(file.path(), ": ", name, " is stored as ", entry.dtype_name,
                         "; weights must be F32, BF16 or F16"));
  }
  return {&file, *entry.dtype, entry.offset, size, shape.empty() ? 1 : shape.back()};
}

}  // namespace trimtab
