#pragma once

// What passes between the residual stream and the layers that a tensor group has cut. Each rank
// holds all of that stream, or with sequence parallelism its share of the tokens. On one rank
// these return what they are given.

#include "model/pass.h"

namespace trimtab {

/// All tokens of a value of the residual stream.
View gather_tokens(Pass& pass, const View& x);

/// The sum of the ranks' terms, as a value of the residual stream. It may take the term's place.
View sum_tokens(Pass& pass, const View& term);

/// The rank's own among equal parts of the columns.
View own_columns(const Pass& pass, View whole);

/// The rank's columns in their place among those of all ranks, with zeros for the others'.
View among_zeros(Pass& pass, const View& own);

}  // namespace trimtab
