#pragma once

#include <list>
#include <map>
#include <string>
#include <vector>

#include "checkpoint/checkpoint.h"
#include "checkpoint/unchanged.h"

namespace trimtab {

/// A weight in a file, or else in a checkpoint.
struct StoredTensor {
  const File* file;
  DType dtype;
  int64_t offset;
  int64_t size;
  int64_t width;
  const Checkpoint* checkpoint = nullptr;
  std::string name;
  /// If it is stored as several tensors: each one's file and offset. They are equal parts of it.
  std::vector<std::pair<const File*, int64_t>> parts = {};

  /// Reads the elements as they are stored.
  void read(const Range& range, void* data) const;
  [[nodiscard]] std::vector<float> floats(int64_t first, int64_t count) const;
};

/// A tensor of any dtype in a file.
struct RawTensor {
  const File* file = nullptr;
  int64_t offset = 0;
  int64_t bytes = 0;

  void read(int64_t first, int64_t count, void* data) const {
    file->read(offset + first, data, count);
  }
};

/// Whether two tensors hold the same numbers, whatever their dtypes.
bool same_values(const StoredTensor& a, const StoredTensor& b);

/// The tensors of a model or adapter, in one safetensors file or several, or in the checkpoint
/// whose manifest is the one path given.
class TensorFiles {
 public:
  explicit TensorFiles(const std::vector<std::string>& paths);
  TensorFiles(const TensorFiles&) = delete;
  TensorFiles& operator=(const TensorFiles&) = delete;

  [[nodiscard]] bool empty() const { return readers_.empty() && !checkpoint_; }
  [[nodiscard]] bool is_checkpoint() const { return checkpoint_ != nullptr; }
  [[nodiscard]] bool contains(const std::string& name) const { return owners_.contains(name); }
  [[nodiscard]] std::vector<std::string> names() const;
  /// Throws an InputError unless the tensor is there, with this shape and a weight's dtype.
  [[nodiscard]] StoredTensor get(const std::string& name, const std::vector<int64_t>& shape) const;
  /// The same, of one that is stored as these equal parts.
  [[nodiscard]] StoredTensor joined(const std::vector<std::string>& parts,
                                    const std::vector<int64_t>& shape) const;
  /// The same, of one in a file, with the dtype of that name.
  [[nodiscard]] RawTensor raw(const std::string& name, std::string_view dtype,
                              const std::vector<int64_t>& shape) const;
  /// The same, of one in a file, which has that many bytes if they are given.
  [[nodiscard]] RawTensor raw(const std::string& name, std::optional<int64_t> bytes = {}) const;
  /// Of one in a file, to be copied under the name `as`.
  [[nodiscard]] UnchangedTensor unchanged(const std::string& name, std::string as) const;
  /// Empty if it is not there.
  [[nodiscard]] std::vector<int64_t> shape_of(const std::string& name) const;

 private:
  void add_file(const std::string& path);
  [[nodiscard]] const TensorEntry& entry_of(const std::string& name,
                                            const std::vector<int64_t>& shape) const;
  [[nodiscard]] bool in_a_file(const std::string& name) const;
  [[nodiscard]] const SafetensorsReader& owner_of(const std::string& name) const;

  std::list<SafetensorsReader> readers_;
  std::unique_ptr<Checkpoint> checkpoint_;
  std::map<std::string, const SafetensorsReader*> owners_;  ///< None for those of the checkpoint.
};

}  // namespace trimtab
