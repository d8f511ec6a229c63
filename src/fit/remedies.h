#pragma once

#include "fit/plan.h"

namespace trimtab {

/// The smallest changes that make a job fit, those that keep its result first. Each is found, and
/// checked, by planning it.
std::vector<Remedy> find_remedies(const Plan& closest, const Pretrained& model);

}  // namespace trimtab
