#pragma once

#include <c10/util/FunctionRef.h>

#include "kernels/kernel_set.h"
#include "runtime/arenas.h"
#include "runtime/communicator.h"
#include "runtime/side_stream.h"

namespace trimtab {

/// Runs the ops that cross between the arenas and the world: feed, fetch, load and store.
using HostOps = c10::function_ref<void(const Call&)>;

/// What a process brings to a program. One rank without offload to disk needs none of it.
struct Seat {
  /// By axis; none for one along which there is no other rank.
  std::array<const Communicator*, kAxes> communicators{};
  ArenaFiles files;

  [[nodiscard]] const Communicator* along(Axis axis) const { return communicators[index_of(axis)]; }
  [[nodiscard]] int rank() const {
    return along(Axis::World) == nullptr ? 0 : along(Axis::World)->rank();
  }
};

/// Owns the arenas and the streams, and runs a program's segments. It allocates nothing after that.
class Executor {
 public:
  /// With `poison`, every byte of memory that holds no live value is kept at 0xFF.
  Executor(const Program& program, const MemoryPlan& plan, const KernelSet& kernels, bool poison,
           const Seat& seat = {});

  void run(std::size_t segment, const Sizes& sizes, const StepScalars& scalars, HostOps host);

  [[nodiscard]] const KernelSet& kernels() const { return kernels_; }
  /// How long compute has stood still for the other streams and ranks, in all.
  [[nodiscard]] double waiting_seconds() const { return waiting_seconds_; }

 private:
  void poison_dead_buffers(Phase phase) const;
  void wait(const Op& op);
  [[nodiscard]] Call bind(const Op& op) const;
  /// For an op of any stream that needs only the arenas and the other ranks.
  void execute(const Op& op) const;
  void compute(const Op& op) const;
  void communicate(const Call& call) const;

  const Program& program_;
  KernelSet kernels_;
  KernelSet host_kernels_;
  bool poison_;
  Seat seat_;
  Arenas arenas_;
  Sizes sizes_;
  StepScalars scalars_;
  double waiting_seconds_ = 0;
  // Last, so that their threads end before what they use.
  SideStream communication_;
  SideStream copies_;
};

}  // namespace trimtab
