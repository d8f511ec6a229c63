#pragma once

#include <cstddef>
#include <cstdint>

#include "core/file.h"

namespace trimtab {

/// An arena's memory. Every page is touched at once, so a shortage shows before training starts.
class ArenaMemory {
 public:
  /// With `shared`, the memory is that file's, and other processes may map it too.
  explicit ArenaMemory(std::int64_t bytes, const File* shared = nullptr);
  ArenaMemory(const ArenaMemory&) = delete;
  ArenaMemory& operator=(const ArenaMemory&) = delete;
  ~ArenaMemory();

  [[nodiscard]] std::byte* data() const { return data_; }

 private:
  std::byte* data_ = nullptr;
  std::size_t bytes_;
};

}  // namespace trimtab
