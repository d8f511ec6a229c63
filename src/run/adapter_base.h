#pragma once

#include "pretrained/pretrained.h"

namespace trimtab {

/// On any model but its own, an adapter gives numbers that nobody has trained, so that is an
/// InputError. `identity` is the model's. An adapter that records no base takes any.
void require_its_base(Pretrained& model, const Facts& identity, int threads);

}  // namespace trimtab
