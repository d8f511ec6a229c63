#pragma once

#include "compile/job.h"
#include "fit/hardware.h"
#include "fit/request.h"

namespace trimtab {

/// A typical step.
struct Workload {
  double rows = 1;  ///< Of all ranks together.
  double row_tokens = 1;
  double supervised_share = 1;
  std::vector<LengthClass> classes = {};  ///< As in Lengths.
};

/// The seconds of a step, by what the compute stream does or waits for.
struct Estimate {
  double compute = 0;
  double traffic = 0;
  double copies = 0;
  double host = 0;  ///< Arithmetic on offloaded state.

  [[nodiscard]] double seconds() const { return compute + traffic + copies + host; }
  void add(const Estimate& other, double times);
};

/// Plays the job's streams on a clock. The program is symbolic in its tokens, so `capacity` need
/// not be the one that it was compiled for, unless it has long rows. A job that trains nothing
/// evaluates the rows instead.
Estimate estimate_step(const Job& job, int64_t capacity, const Workload& workload,
                       const Hardware& hardware);

}  // namespace trimtab
