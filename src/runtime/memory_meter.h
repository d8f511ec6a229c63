#pragma once

#include <array>
#include <cstdint>

#include "program/program.h"

namespace trimtab {

/// The resident memory of this process, in bytes.
struct Resident {
  int64_t now;
  int64_t peak;
};

Resident resident_memory();

/// Makes the libraries start their threads and take their buffers, so that what the process holds
/// outside the arenas can be measured before any arena exists.
void warm_up(const Target& target);

/// The highest resident memory seen in each phase, or on a GPU the most that was used of the GPU.
///
/// The kernel keeps one high-water mark for the process. Resetting it would falsify what tools
/// outside read, so a phase gets the mark if it raised it, and otherwise the reading at its end.
class MemoryMeter {
 public:
  explicit MemoryMeter(Device device) : device_(device) {}

  /// Attributes the time since the last call to `phase`.
  void record(Phase phase);
  /// 0 for a phase that never ran.
  [[nodiscard]] int64_t peak(Phase phase) const { return peaks_[index_of(phase)]; }

 private:
  Device device_;
  std::array<int64_t, kPhases> peaks_{};
  int64_t mark_ = 0;
};

}  // namespace trimtab
