#pragma once

#include "kernels/kernel_set.h"

namespace trimtab {

/// Runs an op that works on the rank's own `cut` of the words or channels: its attributes then
/// count from the first of all, and its tables are without their padding. See Op::cut.
void run_on_cut(Kernel kernel, const Call& call, Cut cut);

}  // namespace trimtab
