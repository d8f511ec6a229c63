#pragma once

// The safetensors format, read and written a piece at a time.

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "core/dtype.h"
#include "core/file.h"

namespace trimtab {

struct TensorEntry {
  std::string dtype_name;
  std::optional<DType> dtype;  ///< Empty unless it is one that weights can have.
  std::vector<int64_t> shape;
  int64_t offset = 0;  ///< Of its first byte in the file.
};

class SafetensorsReader {
 public:
  /// Checks the header, of at most 100 MB, against the file's size. Reads no tensor.
  explicit SafetensorsReader(const std::string& path);

  [[nodiscard]] const File& file() const { return file_; }
  [[nodiscard]] const std::map<std::string, TensorEntry>& tensors() const { return tensors_; }

 private:
  File file_;
  std::map<std::string, TensorEntry> tensors_;
};

class SafetensorsWriter {
 public:
  struct Tensor {
    std::string name;
    std::vector<int64_t> shape;
  };

  /// Several writers can fill one file, if they list the same tensors. One writes the header.
  SafetensorsWriter(File file, const std::vector<Tensor>& tensors, DType dtype);

  [[nodiscard]] DType dtype() const { return dtype_; }
  void write_header() const;

  /// Writes `count` elements of a tensor, from element `first`.
  void write(const std::string& name, int64_t first, int64_t count, const void* data) const;
  void sync() const { file_.sync(); }

 private:
  File file_;
  DType dtype_;
  std::string header_;
  std::map<std::string, int64_t> offsets_;
};

}  // namespace trimtab
