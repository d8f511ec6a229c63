#pragma once

#include "model/config_reader.h"
#include "ops/kinds/rope.h"

namespace trimtab {

using Rope = RopeTableAttrs;

/// What holds where the config's RoPE parameters are silent.
struct RopeDefaults {
  double theta = 10000;
  std::optional<double> share;  ///< Of a head's channels that turn; none if that must be all.
  const char* theta_key = "rope_theta";  ///< Of the config itself, which goes before `theta`.
  bool calls_longrope_yarn = false;      ///< Or "su", as the first configs of Phi-3 do.
};

ConfigReader rope_parameters(const ConfigReader& config);

/// With the config's scaling applied.
Rope read_rope(const ConfigReader& config, int64_t head_dim, const RopeDefaults& defaults = {});
/// The same where layers with a sliding window have a RoPE of their own.
Rope read_rope_by_type(const ConfigReader& config, bool sliding, int64_t head_dim,
                       const RopeDefaults& defaults);

}  // namespace trimtab
