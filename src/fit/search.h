#pragma once

#include <vector>

#include "fit/budget.h"
#include "fit/estimate.h"

namespace trimtab {

/// More tokens than this in one matmul bring no more speed. Only rows beyond it go in tiles
/// unasked.
constexpr int64_t saturating_tokens(Device device) { return device == Device::Cpu ? 1024 : 8192; }

/// A job, and what may be chosen for it.
struct Problem {
  /// Its distribution is the plain one, which the others have to beat clearly. The capacity and
  /// the recomputed layers are chosen where they are left out.
  JobSettings settings;
  std::vector<Distribution> others;
  Budget budget;
  Workload workload;
  Hardware hardware;
  /// Much quicker: the first that fits is taken, and if none does the answer has no candidates.
  bool first_fit = false;
};

/// The best that a distribution can do.
struct Candidate {
  Distribution distribution;
  Choices choices;
  Estimate estimate;
  Needs needs;  ///< Exact for one that was compiled, and otherwise a lower bound.
  bool fits = false;
};

struct Fit {
  Job job;
  /// The job's own, and then those of the other distributions that had to be looked at.
  std::vector<Candidate> candidates;
};

/// Compiles the job in the way that is estimated fastest among those within the budget. If none
/// is, the result is the one that comes closest, for the caller to report.
Fit auto_fit(const Problem& problem);

}  // namespace trimtab
