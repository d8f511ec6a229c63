#pragma once

#include <c10/util/FunctionRef.h>

#include "kernels/kernel_set.h"
#include "runtime/arenas.h"
#include "runtime/communicator.h"
#include "runtime/profile.h"
#include "runtime/streams.h"

namespace trimtab {

/// Runs the ops that cross between the arenas and the world: feed, fetch, load and store. Their
/// operands are in memory that the caller's thread can reach.
using HostOps = c10::function_ref<void(const Call&)>;

/// What a process brings to a program. One rank without offload to disk needs none of it.
struct RankResources {
  /// By axis; none for one along which there is no other rank.
  std::array<const Communicator*, kAxes> communicators{};
  ArenaFiles files;
  /// Replaces the device's own streams, for tests.
  std::function<std::unique_ptr<Streams>(Streams::Runner)> make_streams;

  [[nodiscard]] const Communicator* along(Axis axis) const { return communicators[index_of(axis)]; }
  [[nodiscard]] int rank() const {
    return along(Axis::World) == nullptr ? 0 : along(Axis::World)->rank();
  }
};

/// Owns the arenas and the streams, and runs a program's segments. It allocates nothing after that.
class Executor : Binder {
 public:
  /// With `poison`, every byte of memory that holds no live value is kept at 0xFF.
  Executor(const Program& program, const MemoryPlan& plan, KernelSet kernels, bool poison,
           const RankResources& resources = {});

  /// Returns when all of the segment has run. Until then it waits for the device only before an op
  /// of the compute stream that runs on the host, of which a micro-batch has none after its feeds.
  void run(std::size_t segment, const Sizes& sizes, const StepScalars& scalars, HostOps host,
           Profile* profile = nullptr);

  /// For the memory that host ops work on.
  [[nodiscard]] const KernelSet& host_kernels() const { return host_kernels_; }
  /// How long compute has stood still for the other streams and ranks, in all.
  [[nodiscard]] double waiting_seconds() const { return streams_->waiting_seconds(); }

 private:
  void poison_dead_buffers(Phase phase);
  void issue(const Op& op, HostOps host);
  void synchronize();
  template <class Body>
  void timed(const Op& op, bool on_host, const Body& body) const;
  [[nodiscard]] Matrix bind(const View& view) const final { return arenas_.bind(view, sizes_); }
  [[nodiscard]] Call call_of(const Op& op, void* stream = nullptr) const;
  /// For an op of any stream that needs only the arenas and the other ranks.
  void execute(const Op& op, void* stream) const;
  void compute(Call call) const;
  void communicate(const Call& call) const;

  const Program& program_;
  KernelSet kernels_;
  KernelSet host_kernels_;
  bool poison_;
  RankResources resources_;
  Arenas arenas_;
  Sizes sizes_;
  StepScalars scalars_;
  Profile* profile_ = nullptr;
  bool idle_ = true;  ///< The compute stream has been given nothing since it was waited for.
  std::unique_ptr<Streams> streams_;  ///< Last, so that they end before what they use.
};

}  // namespace trimtab
