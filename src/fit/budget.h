#pragma once

// The one definition of whether a job fits.

#include <optional>

#include "compile/job.h"

namespace trimtab {

/// An expert or context group may be all of the data axis, whose collectives run beside its own.
constexpr bool connects_apart(Axis axis) { return axis == Axis::Expert || axis == Axis::Context; }

/// What a job's arenas take of a device, and of a node's memory and disk. On a CPU the device's
/// are among the node's.
struct Needs {
  int64_t device = 0;
  int64_t node = 0;
  int64_t disk = 0;
  int64_t host = 0;       ///< A rank's arenas in host memory, shared ones included.
  int communicators = 0;  ///< That a rank is in.
};

/// What a rank takes outside its arenas.
struct Overhead {
  int64_t process_bytes = 0;         ///< Of its node's memory.
  std::optional<int64_t> gpu_bytes;  ///< Of its GPU's, if it has one.
  int64_t communicator_bytes = 0;    ///< For each, where `gpu_bytes` leaves them out.
  int ranks_per_node = 1;

  /// Of the device that runs the job.
  [[nodiscard]] int64_t runtime_bytes(const Needs& needs) const;
  [[nodiscard]] int64_t node_bytes(const Needs& needs) const;
};

struct Limit {
  enum class Of : std::uint8_t { DeviceArena, Device, Node, Disk };
  Of of;
  std::string name;
  int64_t bytes;
};

struct Budget {
  std::vector<Limit> limits;
  Overhead overhead;

  [[nodiscard]] int64_t needed(const Limit& limit, const Needs& needs) const;
  /// The bytes that are missing, of all limits together. With none, the job fits.
  [[nodiscard]] int64_t shortage(const Needs& needs) const;
  /// None if there is no such limit.
  [[nodiscard]] const Limit* find(std::string_view name) const;
  /// Adds the limit, or replaces the one of its name.
  void set(const Limit& limit);
};

/// By the job's plan.
Needs needs_of(const Job& job);

/// What no plan of a drafted job can be below, were it drafted for `capacity`, which is at least
/// its own: the most that is alive at once. It takes a fraction of the planner's time.
Needs least_needs(const Job& draft, int64_t capacity);

}  // namespace trimtab
