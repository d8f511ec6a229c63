#pragma once

// After the last mixer that looks at other tokens, only the supervised ones are of use.

#include "model/pass.h"

namespace trimtab {

/// The supervised rows of x, unless those are all that it has.
View supervised_rows(Pass& pass, const View& x);

/// x with the rows of `like`: its supervised ones, or all, with zeros for those that it lacks. Each
/// way is the backward of the other.
View with_rows_of(Pass& pass, const View& x, const View& like);

}  // namespace trimtab
