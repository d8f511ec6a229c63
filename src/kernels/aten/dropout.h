#pragma once

#include "kernels/attention.h"

namespace trimtab::aten {

/// Attention with dropout, on any device.
void attend_with_dropout(const AttentionCall& call);
void attend_with_dropout(const AttentionBackwardCall& call);

}  // namespace trimtab::aten
