#pragma once

#include <string>
#include <vector>

#include "trimtab/settings.h"

namespace trimtab {

/// Runs a job of a few seconds that takes a device through its arenas and streams, with dead
/// buffers poisoned. Returns the loss of each step, and of an evaluation. If `disk_folder` is
/// given, all that can be is offloaded.
std::vector<double> rehearse(const Target& target, DType dtype,
                             const std::optional<std::string>& disk_folder);

}  // namespace trimtab
