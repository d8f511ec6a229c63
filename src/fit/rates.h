#pragma once

#include "fit/hardware.h"
#include "trimtab/settings.h"

namespace trimtab {

/// Times a few ops on this machine's device, and replaces the rates of `assumed` that they show:
/// those of its kernels and of copies. It takes a fraction of a second, and on a CPU under 40 MiB.
Hardware measure_rates(const Target& target, DType dtype, Hardware assumed);

}  // namespace trimtab
