#pragma once

#include <algorithm>
#include <array>
#include <vector>

#include "program/program.h"

namespace trimtab {

/// Every buffer starts at a multiple of this, which suits AVX-512 and cuBLAS alike.
inline constexpr int64_t kAlignment = 256;
/// The offset of a buffer that no op uses.
inline constexpr int64_t kUnplaced = -1;

struct PhaseMemory {
  std::array<int64_t, kArenas> arena_bytes{};  ///< How far into each arena the phase reaches.
  int64_t library_bytes = 0;                   ///< Allocated by ATen, beside the device arena.
  /// The device arena's contents at the phase's fullest moment.
  std::array<int64_t, kPurposes> purpose_bytes{};

  [[nodiscard]] int64_t device_bytes() const {
    return arena_bytes[index_of(Arena::Device)] + library_bytes;
  }
};

/// Where each buffer of a program lives.
struct MemoryPlan {
  std::vector<int64_t> offsets;  ///< By buffer, into the buffer's arena.
  std::array<PhaseMemory, kPhases> phases{};

  [[nodiscard]] int64_t arena_bytes(Arena arena) const {
    int64_t bytes = 0;
    for (const PhaseMemory& phase : phases)
      bytes = std::max(bytes, phase.arena_bytes[index_of(arena)]);
    return bytes;
  }

  [[nodiscard]] int64_t device_bytes() const {
    int64_t bytes = 0;
    for (const PhaseMemory& phase : phases) bytes = std::max(bytes, phase.device_bytes());
    return bytes;
  }
};

}  // namespace trimtab
