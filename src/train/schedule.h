#pragma once

#include <cstdint>

#include "trimtab/settings.h"

namespace trimtab {

/// A number of steps, given as it is or, below 1, as a fraction of `total`.
std::int64_t steps_of(double count_or_fraction, std::int64_t total);

/// The learning rate of the update after `done` of `total` updates, as Transformers or
/// DeepSpeed schedules it. With Transformers' warm-up, that of the first update is 0.
double learning_rate_at(const RunSettings& settings, std::int64_t done, std::int64_t total);

}  // namespace trimtab
