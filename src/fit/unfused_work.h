#pragma once

#include "ops/cost.h"

namespace trimtab {

/// What the aten set does on a GPU where the cuda set has one kernel: several calls on each block,
/// each of which reads and writes it in fp32.
struct UnfusedWork {
  double launches = 0;
  double bytes = 0;
};

/// Nothing for an op that both sets do alike.
UnfusedWork unfused_work(const Op& op, const Contents& contents, int tensor_ranks);

}  // namespace trimtab
