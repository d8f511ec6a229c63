#pragma once

// The forward and backward of a decoder's layers, as ops.

#include <vector>

#include "model/pass.h"

namespace trimtab {

/// What a layer's forward leaves for its backward. Norms are cheap, so their outputs are not among
/// it: the backward computes them again where a gradient needs them.
struct LayerActivations {
  struct OfSublayer {
    View x;  ///< What its norm read.
    View rstd;
    Mixed::Backward backward;
    View mixed;  ///< What its post-norm read.
    View post_rstd;
  };

  std::vector<OfSublayer> sublayers;
  View x;
  View y;
};

/// Adds to `stream`, or starts it if there is none.
LayerActivations::OfSublayer sublayer_forward(Pass& pass, const Sublayer& sublayer, const View& x,
                                              View& stream);
/// Returns the gradient of what its norm read, plus any `dresidual`.
View sublayer_backward(Pass& pass, const Sublayer& sublayer,
                       const LayerActivations::OfSublayer& own, const View& doutput,
                       const View& dresidual);

/// The model's last layer gives only the supervised tokens, unless ranks have a share of the
/// tokens.
LayerActivations layer_forward(Pass& pass, const DecoderLayer& layer, const View& x);
/// Returns the gradient of the layer's input.
View layer_backward(Pass& pass, const DecoderLayer& layer, const LayerActivations& saved,
                    const View& dy);

}  // namespace trimtab
