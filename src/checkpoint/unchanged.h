#pragma once

// Tensors of a model's files that training does not touch, such as a vision tower's. They are never
// loaded, but copied from file to file.

#include "checkpoint/safetensors.h"

namespace trimtab {

/// Where a checkpoint of a whole model has them.
inline constexpr const char* kUnchangedName = "unchanged.safetensors";

struct UnchangedTensor {
  std::string name;
  TensorEntry entry;
  const File* file;
};

int64_t bytes_of(const std::vector<UnchangedTensor>& tensors);

/// A safetensors file of them alone. It returns once that is on disk.
void write_unchanged(const std::string& path, std::vector<UnchangedTensor> tensors);

}  // namespace trimtab
