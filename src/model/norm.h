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

}  // namespace trimtab
