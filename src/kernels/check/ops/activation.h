#pragma once

#include <cmath>
#include <numbers>

#include "kernels/check/catalog.h"
#include "ops/kinds/activation.h"

namespace trimtab::checks {

/// The function's value at x, and its derivative.
inline std::pair<Exact, Exact> activated(const Exact& x, Activation function) {
  using std::numbers::pi;
  const double linear = 2 * std::sqrt(2 / pi);
  const double cubic = 0.044715 * linear;
  const auto times_x = [&](const Exact& gate, const Exact& slope) {
    return std::pair(x * gate, gate + x * slope);
  };
  if (function == Activation::Identity) return {x, Exact::constant(1)};
  if (function == Activation::Gelu)
    return times_x((erf(x * std::sqrt(0.5)) + 1) * 0.5,
                   exp(x * x * -0.5) * (1 / std::sqrt(2 * pi)));
  if (function == Activation::GeluByTanh) {
    const Exact gate = sigmoid(x * (x * x * cubic + linear));
    return times_x(gate, gate * (1 - gate) * (x * x * (3 * cubic) + linear));
  }
  const Exact gate = sigmoid(x);
  if (function == Activation::Sigmoid) return {gate, gate * (1 - gate)};
  return times_x(gate, gate * (1 - gate));
}

inline void activation(Formula& f) {
  const auto [value, slope] = activated(f.in("in"), f.attrs<ActivationAttrs>().function);
  const auto gated = [&](const Exact& x) { return f.has("up") ? x * f.in("up") : x; };
  if (f.is<ops::Activate>()) {
    f.write("out", gated(value));
  } else {
    f.write("din", gated(f.in("dout") * slope));
    f.write("dup", f.in("dout") * value);
  }
}

inline void activation_cases(Checker& c) {
  using enum Activation;
  const Operand x = c.tokens(c.sizes.width);
  const Operand y = c.tokens(c.sizes.width);
  for (const Activation function : {Silu, Gelu, GeluByTanh, Sigmoid, Identity}) {
    const Operand up = function == Gelu ? Operand{} : c.tokens(c.sizes.width);
    c.run<ops::Activate>({.in = x, .up = up, .out = y}, {function});
    c.run<ops::ActivateBackward>({.in = x, .up = up, .dout = y, .din = x, .dup = up}, {function});
  }
}

inline OpChecks activation_checks() {
  return {{{ops::Activate::kName, activation}, {ops::ActivateBackward::kName, activation}},
          activation_cases};
}

}  // namespace trimtab::checks
