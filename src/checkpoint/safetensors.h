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
  int64_t bytes = 0;
};

class SafetensorsReader {
 public:
  /// Checks the header against the file's size, and reads no tensor. A header has at most 100 MB
  /// and 2^22 values, and sizes and offsets are below 2^62.
  explicit SafetensorsReader(const std::string& path);

  [[nodiscard]] const File& file() const { return file_; }
  [[nodiscard]] int64_t data_start() const { return data_start_; }
  [[nodiscard]] const std::map<std::string, TensorEntry>& tensors() const { return tensors_; }

 private:
  File file_;
  int64_t data_start_ = 0;
  std::map<std::string, TensorEntry> tensors_;
};

struct TensorSpec {
  std::string name;
  std::vector<int64_t> shape;
  DType dtype = DType::F32;

  [[nodiscard]] int64_t bytes() const;
  [[nodiscard]] int64_t width() const { return shape.empty() ? 1 : shape.back(); }
};

/// A file that has yet to be written.
struct SafetensorsLayout {
  std::string header;            ///< Its first bytes.
  std::vector<int64_t> offsets;  ///< Where each tensor starts, in the order given.
};

SafetensorsLayout lay_out(const std::vector<TensorSpec>& tensors);
/// The same for tensors of any dtype, by name. Their own offsets do not count.
SafetensorsLayout lay_out(const std::vector<std::pair<std::string, TensorEntry>>& tensors);

}  // namespace trimtab
