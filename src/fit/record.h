#pragma once

// What is told of a plan.

#include "fit/plan.h"

namespace trimtab {

/// The content of plan.json. A report needs nothing else of the job.
Json record_of(const Plan& plan, const Pretrained& model);

/// What each of the record's candidates takes of its device, runtime included.
std::vector<int64_t> candidate_totals(const Plan& plan);

/// Throws OutOfMemory for a job that does not fit, with its largest parts and its remedies.
void require_fit(const Plan& plan);

}  // namespace trimtab
