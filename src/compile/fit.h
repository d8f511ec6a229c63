#pragma once

#include <vector>

#include "compile/estimate.h"
#include "compile/needs.h"

namespace trimtab {

/// A job, and what may be chosen for it.
struct Question {
  /// Its distribution is the plain one, which the others have to beat clearly. The capacity and
  /// the recomputed layers are chosen where they are left out.
  JobSettings settings;
  std::vector<Distribution> others;
  Budget budget;
  Workload workload;
  Hardware hardware;
  /// Much quicker: the first that fits is taken, and if none does the answer has no candidates.
  bool any_will_do = false;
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
Fit auto_fit(const Question& question);

/// The same for a job whose distribution is fixed, where the machine's rates hardly matter.
Job fit_job(const JobSettings& settings, const Budget& budget);

}  // namespace trimtab
