#pragma once

// From the outputs of a layer's projection to queries, keys and values, to what attention gives.

#include <array>

#include "model/pass.h"

namespace trimtab {

struct Attended {
  View qkv;                  ///< In that order, whatever the projection's was.
  View rotated;              ///< The queries and keys that attention saw.
  std::array<View, 2> rstd;  ///< Of their heads, where those are normed.
  View out;
  View logsumexp;
};

/// It may change `projected`.
Attended attention_forward(Pass& pass, const DecoderLayer& layer, const View& projected);

/// Returns the gradient of `projected`.
View attention_backward(Pass& pass, const DecoderLayer& layer, const Attended& saved,
                        const View& dout);

}  // namespace trimtab
