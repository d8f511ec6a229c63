#pragma once

#include "kernels/aten/tensors.h"
#include "ops/kinds/dropout.h"

namespace trimtab::aten {

void apply_dropout(const CallOf<ops::Dropout>& call);

/// Replaces channels by the fp32 factors that dropout puts on them.
at::Tensor mask_of(const at::Tensor& x, const at::Tensor& keys, float probability,
                   const at::Tensor& room);

}  // namespace trimtab::aten
