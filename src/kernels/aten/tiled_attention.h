#pragma once

#include "kernels/attention.h"

namespace trimtab::aten {

/// Attention that is beyond the libraries, on any device, in memory that is linear in the row.
void attend_in_tiles(const AttentionCall& call);
void attend_in_tiles(const AttentionBackwardCall& call);

}  // namespace trimtab::aten
