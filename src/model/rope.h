#pragma once

#include "model/architecture.h"
#include "model/config_reader.h"

namespace trimtab {

/// What holds where the config's RoPE parameters are silent.
struct RopeDefaults {
  double theta = 10000;
  std::optional<double> share;  ///< Of a head's channels that turn; none if that must be all.
};

/// With the config's scaling applied.
Rope read_rope(const ConfigReader& config, int64_t head_dim, const RopeDefaults& defaults = {});

}  // namespace trimtab
