#pragma once

#include "kernels/attention.h"
#include "ops/kinds/dropout.h"

namespace trimtab::aten {

void apply_dropout(const CallOf<ops::Dropout>& call);

/// Attention with dropout, on any device.
void attend_with_dropout(const AttentionCall& call);
void attend_with_dropout(const AttentionBackwardCall& call);

}  // namespace trimtab::aten
