#pragma once

#include <optional>

#include "compile/job.h"

namespace trimtab {

/// What a job's arenas take of a device, and of a node's memory and disk. On a CPU the device's
/// are among the node's.
struct Needs {
  int64_t device = 0;
  int64_t node = 0;
  int64_t disk = 0;
  int communicators = 0;  ///< That a rank is in.
};

/// What they may take; none for no limit.
struct Budget {
  std::optional<int64_t> device_bytes;
  std::optional<int64_t> node_bytes;
  std::optional<int64_t> disk_bytes;
  int64_t communicator_bytes = 0;  ///< What each takes of the device's.

  /// The bytes that are missing, of all three together.
  [[nodiscard]] int64_t shortage(const Needs& needs) const;
};

/// By the job's plan.
Needs needs_of(const Job& job);

/// What no plan of a drafted job can be below, were it drafted for `capacity`, which is at least
/// its own: the most that is alive at once. It takes a fraction of the planner's time.
Needs least_needs(const Job& draft, int64_t capacity);

}  // namespace trimtab
