#pragma once

#include <cmath>
#include <numbers>

#include "kernels/check/catalog.h"
#include "ops/kinds/gelu.h"

namespace trimtab::checks {

inline void gelu_or_gradient(Formula& f) {
  using std::numbers::pi;
  const bool by_tanh = f.attrs<GeluAttrs>().by_tanh;
  const double linear = 2 * std::sqrt(2 / pi);
  const double cubic = 0.044715 * linear;
  const Exact x = f.in("in");
  const Exact gate =
      by_tanh ? sigmoid(x * (x * x * cubic + linear)) : (erf(x * std::sqrt(0.5)) + 1) * 0.5;
  if (f.is<ops::Gelu>()) {
    f.write("out", x * gate);
    return;
  }
  const Exact slope = by_tanh ? gate * (1 - gate) * (x * x * (3 * cubic) + linear)
                              : exp(x * x * -0.5) * (1 / std::sqrt(2 * pi));
  f.write("in", f.in("dout") * (gate + x * slope));
}

inline void gelu_cases(Checker& c) {
  const Operand x = c.tokens(c.sizes.width);
  const Operand y = c.tokens(c.sizes.width);
  for (const bool by_tanh : {false, true}) {
    c.run<ops::Gelu>({.in = x, .out = y}, {by_tanh});
    c.run<ops::GeluBackward>({.in = x, .dout = y}, {by_tanh});
  }
}

inline OpChecks gelu_checks() {
  return {{{ops::Gelu::kName, gelu_or_gradient}, {ops::GeluBackward::kName, gelu_or_gradient}},
          gelu_cases};
}

}  // namespace trimtab::checks
