#pragma once

// From a request to a plan: the same way for `plan`, `train`, `eval` and a C++ Trainer.

#include "fit/plan.h"

namespace trimtab {

/// The fastest plan that fits, or else the closest; if `advising`, with its remedies. A launch
/// fetches the weights once the job is known to fit, as their dtype may change the plan.
Plan make_plan(JobRequest request, Pretrained& model, const Lengths& lengths, Launch launch,
               const Console& console, bool advising = true);

/// Throws an InputError if the job has to offload to a folder that cannot be written to.
void require_offload_folder(const JobRequest& request);

/// By axis. Every rank calls this; the first call connects them.
std::array<const Communicator*, kAxes> communicators_of(const Team& team, const DeviceMesh& mesh);

/// Compiles the forward pass of a reference that is not the job's own model, in the plan's layout.
/// It runs before the job loads, so the plan grows only if that needs more.
Job add_reference(Plan& plan, const Pretrained& model, const Pretrained& reference);

/// On paper: the largest max_length that fits, to within a 256th. It is 2 if none does. The
/// request's cache is for empty prompts.
int64_t longest_row(JobRequest request, Pretrained& model, const Console& console);

}  // namespace trimtab
