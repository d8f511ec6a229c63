#include "compile/fit.h"

#include <algorithm>
#include <utility>

#include "core/text.h"
#include "trimtab/error.h"

namespace trimtab {
namespace {

/// More tokens than this in one matmul bring no more speed.
int64_t saturating_tokens(Device device) { return device == Device::Cpu ? 1024 : 8192; }

}  // namespace

Job fit_job(const JobSettings& settings, const Budget& budget) {
  const int64_t longest = settings.longest_row;
  if (settings.micro_batch_tokens && *settings.micro_batch_tokens < longest) {
    throw InputError(cat("micro_batch_tokens is ", *settings.micro_batch_tokens,
                         ", but the longest row has ", longest,
                         " tokens; raise it, or lower max_length"));
  }
  const auto fits = [&](const Job& job) {
    return (!budget.device_bytes || job.plan.device_bytes() <= *budget.device_bytes) &&
           (!budget.node_bytes || job.node_bytes() <= *budget.node_bytes);
  };
  const int64_t useful = std::min(saturating_tokens(settings.target.device), settings.step_tokens);

  Choices choices{settings.micro_batch_tokens.value_or(std::max(longest, useful)),
                  settings.recomputed_layers.value_or(0)};
  Job job = compile_job(settings, choices);
  while (!fits(job) && !settings.micro_batch_tokens && choices.micro_batch_tokens > longest) {
    choices.micro_batch_tokens = std::max(longest, choices.micro_batch_tokens / 2);
    job = compile_job(settings, choices);
  }
  if (fits(job) || settings.recomputed_layers) return job;

  // Bisect between a count that is too few and the job with the fewest known to fit.
  int64_t too_few = 0;
  job = compile_job(settings, {choices.micro_batch_tokens, job.model.architecture.layers});
  while (fits(job) && job.choices.recomputed_layers - too_few > 1) {
    choices.recomputed_layers = (too_few + job.choices.recomputed_layers) / 2;
    if (Job candidate = compile_job(settings, choices); fits(candidate)) {
      job = std::move(candidate);
    } else {
      too_few = choices.recomputed_layers;
    }
  }
  return job;
}

}  // namespace trimtab
