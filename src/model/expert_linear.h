#pragma once

// A projection of a rank's experts, on routed rows, with its bias and its LoRA adapter.

#include "model/linear.h"

namespace trimtab {

/// What ops::Dispatch gives.
struct Dispatched {
  View offsets;
  View tokens;
  View sorted;
  View places;
  double usual_slots = 0;  ///< As in GroupedAttrs, for each expert.
};

/// Routed rows, or with `by_token` a row for each token.
struct ExpertRows {
  View values;
  bool by_token = false;
};

/// y is routed. It has the bias only if x is by token: that of routed rows is left to the caller.
LinearResult expert_forward(Pass& pass, const ExpertLinear& linear, const Dispatched& rows,
                            const ExpertRows& x);

/// Adds to the gradients of what trains, and returns that of x as routed rows.
View expert_backward(Pass& pass, const ExpertLinear& linear, const Dispatched& rows,
                     const ExpertRows& x, const std::vector<Adapted>& adapted,
                     const ExpertRows& dy);

/// Adds to the routed rows of y their expert's bias, times their weight.
void add_weighted_bias(Pass& pass, const ExpertLinear& linear, const Dispatched& rows,
                       const View& y);
/// Adds to the gradients of that bias and of the weights, from that of y by token.
void weighted_bias_backward(Pass& pass, const ExpertLinear& linear, const Dispatched& rows,
                            const View& dy, const View& dsorted);

}  // namespace trimtab
