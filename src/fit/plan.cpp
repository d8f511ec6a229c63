#include "fit/plan.h"

namespace trimtab {

int64_t Plan::runtime_bytes() const { return site.budget.overhead.runtime_bytes(choice().needs); }

int64_t Plan::peak_bytes() const {
  const Needs& needs = choice().needs;
  return needs.device + (request.target.device == Device::Cpu ? needs.host : 0) + runtime_bytes();
}

Json Plan::layout() const {
  LayoutSettings settings = settings_of(choice(), job().model.architecture.layers);
  settings.vocabulary_slices = std::ssize(job().model.embedding.slices);
  return settings.to_json();
}

std::optional<Plan> search(const JobRequest& request, const Pretrained& model,
                           const Lengths& lengths, const Site& site, bool first_fit) {
  Problem problem = problem_of(request, model, lengths, site.budget, site.hardware);
  problem.first_fit = first_fit;
  Fit fit = auto_fit(problem);
  if (fit.candidates.empty()) return {};
  return Plan{request, lengths, problem.workload, site, std::move(fit)};
}

}  // namespace trimtab
