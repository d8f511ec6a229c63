#pragma once

#include <cstdint>
#include <vector>

#include "model/config_reader.h"

namespace trimtab {

/// The angle per position of each pair of channels, with the config's scaling applied.
std::vector<float> rope_frequencies(const ConfigReader& config, std::int64_t head_dim);

}  // namespace trimtab
