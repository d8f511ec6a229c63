#pragma once

// Experts have room for the worst routing, and an expert group's tokens have a fixed number of
// rows. So for these a program's sizes say neither what is usual, nor what another capacity would
// take.

#include "compile/job.h"
#include "ops/cost.h"

namespace trimtab {

/// For each buffer, whether it holds an expert group's tokens, and so grows with the capacity.
std::vector<bool> buffers_of_expert_groups(const Job& job);

/// The bytes that an op moves if the experts' loads are even. `all` is what its operands hold.
double usual_bytes(const Job& job, const Op& op, const Contents& contents, double all);

}  // namespace trimtab
