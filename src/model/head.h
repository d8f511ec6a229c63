#pragma once

#include <functional>

#include "model/pass.h"

namespace trimtab {

struct HeadResult {
  View losses;  ///< Each label's negative log-probability; the same on all of a tensor group.
  /// In training, emits the rest of the backward, and returns the residual stream's gradient.
  std::function<View()> backward;
};

/// The final norm, the head and its adapter, on the supervised tokens of the residual stream.
///
/// Logits never exist whole, so in training the ops that make them also take their gradient, with
/// each loss weighed by the step's `loss_scale`. A whole head takes one pass. One in slices, or cut
/// over a tensor group, takes two, since no gradient is known before all slices have been seen: the
/// second computes the logits again.
HeadResult head_forward(Pass& pass, const View& stream);

}  // namespace trimtab
