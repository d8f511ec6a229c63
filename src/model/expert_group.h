#pragma once

// What passes between a rank's tokens and experts that an expert group has divided. Each rank sees
// the tokens of all, padded with zeros to their capacity, so no size follows from the routing. On
// one rank these return what they are given.

#include "model/pass.h"

namespace trimtab {

/// The rows of all ranks of the group, in turn.
View gather_for_experts(Pass& pass, const View& x);

/// The rank's own rows of the sum of the ranks' terms, which it spoils.
View sum_from_experts(Pass& pass, const View& term);

}  // namespace trimtab
