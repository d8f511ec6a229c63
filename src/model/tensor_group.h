#pragma once

// What passes between the residual stream and the layers that a tensor group has cut. Each rank
// holds all of that stream, or with sequence parallelism its share of the tokens. On one rank both
// of these return what they are given.

#include "model/pass.h"

namespace trimtab {

/// All tokens of a value of the residual stream.
View gather_tokens(Pass& pass, const View& x);

/// The sum of the ranks' terms, as a value of the residual stream. It may take the term's place.
View sum_tokens(Pass& pass, const View& term);

}  // namespace trimtab
