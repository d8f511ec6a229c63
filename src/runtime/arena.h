#pragma once

#include <cstddef>
#include <cstdint>

namespace trimtab {

/// An arena's memory. Every page is touched at once, so a shortage shows before training starts.
class ArenaMemory {
 public:
  explicit ArenaMemory(std::int64_t bytes);
  ArenaMemory(const ArenaMemory&) = delete;
  ArenaMemory& operator=(const ArenaMemory&) = delete;
  ~ArenaMemory();

  [[nodiscard]] std::byte* data() const { return data_; }

 private:
  std::byte* data_ = nullptr;
  std::size_t bytes_;
};

}  // namespace trimtab
