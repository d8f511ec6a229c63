#pragma once

#include <functional>

#include "model/pass.h"

namespace trimtab {

struct HeadResult {
  /// Each label's negative log-probability, or each score; the same on all of a tensor group.
  View values;
  View hits;  ///< As in ops::HeadLoss. Scores have none.
  /// In training, emits the backward of the values' sum, and returns the residual stream's
  /// gradient. It takes each value's weight, if they are weighed.
  std::function<View(const View& weights)> backward;
};

/// The final norm, the head and its adapter, on the supervised tokens of the residual stream.
///
/// Logits never exist whole, so in training the op that makes them also takes their gradient, times
/// the step's `loss_scale`. A head takes a second pass, which computes them again, where that is
/// not known in the first: if it is in slices, is cut over a tensor group, or both trains and is
/// `weighed`.
HeadResult head_forward(Pass& pass, const View& stream, bool weighed);

/// For generation: the supervised tokens' logits, before any cap, as Result::Logits has them.
View whole_logits(Pass& pass, const View& stream);

}  // namespace trimtab
