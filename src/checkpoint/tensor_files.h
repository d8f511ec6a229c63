#pragma once

#include <list>
#include <map>
#include <string>
#include <vector>

#include "checkpoint/safetensors.h"

namespace trimtab {

/// A weight in a file.
struct StoredTensor {
  const File* file;
  DType dtype;
  int64_t offset;
  int64_t size;

  /// Reads `count` elements, from element `first`, as they are stored.
  void read(int64_t first, int64_t count, void* data) const {
    file->read(offset + first * size_of(dtype), data, count * size_of(dtype));
  }
};

/// Whether two tensors hold the same numbers, whatever their dtypes.
bool same_values(const StoredTensor& a, const StoredTensor& b);

/// The tensors of a model or adapter, in one safetensors file or several.
class TensorFiles {
 public:
  explicit TensorFiles(const std::vector<std::string>& paths);
  TensorFiles(const TensorFiles&) = delete;
  TensorFiles& operator=(const TensorFiles&) = delete;

  [[nodiscard]] bool empty() const { return readers_.empty(); }
  [[nodiscard]] bool contains(const std::string& name) const { return owners_.contains(name); }
  [[nodiscard]] std::vector<std::string> names() const;
  /// Throws an InputError unless the tensor is there, with this shape and a weight's dtype.
  [[nodiscard]] StoredTensor get(const std::string& name, const std::vector<int64_t>& shape) const;

 private:
  std::list<SafetensorsReader> readers_;
  std::map<std::string, const SafetensorsReader*> owners_;
};

}  // namespace trimtab
