#pragma once

#include "model/pass.h"

namespace trimtab {

struct HeadResult {
  View losses;
  View dx;  ///< From the rank's own words. In evaluation nothing reads it, so it is taken out.
};

/// The head, its adapter and the loss, forward and backward, on the supervised tokens `x`.
///
/// A whole head takes one pass. One in slices, or cut over a tensor group, takes two, since no
/// gradient is known before all slices have been seen: the second computes the logits again.
HeadResult cross_entropy(Pass& pass, const View& x);

}  // namespace trimtab
