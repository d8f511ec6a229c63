#pragma once

// The simpler ops inside a residual_norm or a layer_norm.

#include "kernels/call.h"
#include "ops/kinds/norm.h"

namespace trimtab {

inline CallOf<ops::Residual> residual_part(const CallOf<ops::ResidualNorm>& call) {
  static constexpr ops::NoAttrs kNone;
  return {{.x = call.x, .bias = call.bias, .addend = call.addend}, call, kNone, call.scratch};
}

CallOf<ops::RmsNorm> norm_part(const auto& call) {
  return {{.x = call.x, .weight = call.weight, .y = call.y, .rstd = call.rstd},
          call,
          call.attrs,
          call.scratch};
}

}  // namespace trimtab
