#pragma once

#include "fit/choices.h"
#include "fit/site.h"

namespace trimtab {

struct Remedy {
  std::string flags;
  bool changes_result = false;
};

/// A job's program and memory, and how they stand against its budget. It is the same on all ranks.
struct Plan {
  JobRequest request;
  Lengths lengths;
  Workload workload;
  Site site;
  Fit fit;
  std::vector<Remedy> remedies;
  std::optional<Estimate> in_bf16;  ///< Of a CPU's fp32 job, in a plan on paper.

  [[nodiscard]] const Job& job() const { return fit.job; }
  [[nodiscard]] const Candidate& choice() const { return fit.candidates.front(); }
  [[nodiscard]] bool fits() const { return site.budget.shortage(choice().needs) == 0; }
  [[nodiscard]] int64_t runtime_bytes() const;
  /// What the promise is about: the process's peak on a CPU, the device's on a GPU.
  [[nodiscard]] int64_t peak_bytes() const;
  /// All of the layout's settings, be they chosen or given.
  [[nodiscard]] Json layout() const;
};

/// The fastest plan that fits the site, or else the closest. With `first_fit`, which is much
/// quicker, any that fits, or else none.
std::optional<Plan> search(const JobRequest& request, const Pretrained& model,
                           const Lengths& lengths, const Site& site, bool first_fit);

}  // namespace trimtab
