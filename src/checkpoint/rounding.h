#pragma once

// Stochastic rounding of weights as they are saved. Fine-tuning moves most weights by less than
// half a step of bf16, so rounding to the nearest would put them back where they started.

#include "checkpoint/range.h"
#include "core/random.h"

namespace trimtab {

/// Rounds each value to one of its two neighbours in `dtype`, so that it is right on average, and
/// packs the results at the start of `values`. They are the `range` of a tensor of that `width`.
/// The choice follows from `key` and the element's place in the tensor alone.
void round_stochastically(float* values, const Range& range, int64_t width, DType dtype,
                          RandomKey key);

}  // namespace trimtab
