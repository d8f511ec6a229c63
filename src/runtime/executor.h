#pragma once

#include <c10/util/FunctionRef.h>

#include "kernels/kernel_set.h"
#include "memory/plan.h"
#include "runtime/arena.h"

namespace trimtab {

/// The values of the symbols while a segment runs.
struct Sizes {
  int64_t tokens = 0;
  int64_t supervised = 0;
  int64_t rows = 0;
};

/// Runs the ops that cross between the arenas and the world: feed, fetch, load and store.
using HostOps = c10::function_ref<void(const Call&)>;

/// Owns the arenas, and runs a program's segments in them. It allocates nothing after that.
class Executor {
 public:
  /// With `poison`, every byte that holds no live value is kept at 0xFF, a NaN in each float dtype.
  Executor(const Program& program, const MemoryPlan& plan, const KernelSet& kernels, bool poison);

  void run(std::size_t segment, const Sizes& sizes, const StepScalars& scalars, HostOps host);

  [[nodiscard]] const KernelSet& kernels() const { return kernels_; }

 private:
  [[nodiscard]] Matrix bind(const View& view, const Sizes& sizes) const;
  void poison(BufferId buffer) const;

  const Program& program_;
  const MemoryPlan& plan_;
  KernelSet kernels_;
  bool poison_;
  ArenaMemory device_;
  ArenaMemory host_;
};

}  // namespace trimtab
