#pragma once

// The forward and backward of each part of a decoder, as ops.

#include <vector>

#include "model/attention.h"
#include "model/linear.h"

namespace trimtab {

/// Emits the feeds of a micro-batch of up to `capacity` tokens.
Inputs feed_inputs(Builder& builder, const Architecture& architecture, int64_t capacity);

/// What a layer's forward leaves for its backward. Norms and the MLP's activation are cheap, so
/// their outputs are not among it: the backward computes them again where a gradient needs them.
struct LayerActivations {
  View x;
  View attention_rstd;
  LinearResult qkv;
  Attended attended;
  LinearResult middle;  ///< The residual stream after attention.
  View mlp_rstd;
  LinearResult mlp_in;
  LinearResult out;
};

LayerActivations layer_forward(Pass& pass, const DecoderLayer& layer, const View& x);
/// Returns the gradient of the layer's input.
View layer_backward(Pass& pass, const DecoderLayer& layer, const LayerActivations& saved,
                    const View& dy);

/// Adds the supervised tokens' losses to `loss_sum`. When training, also runs the head's backward,
/// and returns the gradient of the residual stream.
View head_loss(Pass& pass, const View& stream, const View& loss_sum);

}  // namespace trimtab
