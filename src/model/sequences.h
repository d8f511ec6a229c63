#pragma once

// The two sequences of a pair share their prefix, whose tokens a micro-batch holds once. What runs
// along a sequence gets copies of them. Where nothing is shared, these functions emit nothing.
//
// Of a long row, what runs along it gets the whole round, on every rank of a context group. Each of
// those then takes its own term of the gradient back through it.

#include "model/pass.h"

namespace trimtab {

/// x with a row for each token of each sequence.
View by_sequence(Pass& pass, const View& x);
/// Room for the gradient of that, which `sum_copies` takes to `dx`.
View room_by_sequence(Pass& pass, const View& dx);
void sum_copies(Pass& pass, const View& of_sequences, const View& dx);

/// x with a row for each token again, from the first sequence that has it.
View by_token(Pass& pass, const View& x);
View by_token_backward(Pass& pass, const View& dy);

}  // namespace trimtab
