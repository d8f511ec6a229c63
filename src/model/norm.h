#pragma once

#include "model/pass.h"

namespace trimtab {

struct Normed {
  View y;
  View rstd;
};

Normed norm_forward(Pass& pass, const Norm& norm, const View& x);

/// Adds to the gradients of what trains, and returns that of x plus `dresidual`, if that is given.
View norm_backward(Pass& pass, const Norm& norm, const View& x, const View& rstd, const View& dy,
                   const View& dresidual);

/// What the backward of a norm of heads needs.
struct NormedHeads {
  View x;
  View rstd;
};

NormedHeads norm_heads(Pass& pass, const HeadNorm& norm, const View& x, const View& y);

/// Adds to the gradient of the weight, and writes that of x plus any `addend`.
void norm_heads_backward(Pass& pass, const HeadNorm& norm, const NormedHeads& saved, const View& dy,
                         const View& dx, const View& addend = {});

}  // namespace trimtab
