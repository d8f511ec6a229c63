#pragma once

#include "fit/hardware.h"
#include "trimtab/settings.h"

namespace trimtab {

struct MeasuredRates {
  Hardware hardware;
  bool busy;  ///< Whether other programs kept the trials from their cores.
};

/// Times a few ops on this machine's device, and replaces the rates of `assumed` that they show:
/// those of its kernels and of copies. It takes about a second, and on a CPU under 40 MiB.
MeasuredRates measure_rates(const Target& target, DType dtype, Hardware assumed);

}  // namespace trimtab
