#pragma once

#include "kernels/check/catalog.h"
#include "ops/kinds/swiglu.h"

namespace trimtab::checks {

inline void swiglu(Formula& f) {
  const int64_t width = f.values("gate_up").size(1) / 2;
  const Exact gate = f.in("gate_up").slice(1, 0, width);
  const Exact up = f.in("gate_up").slice(1, width, 2 * width);
  const Exact s = sigmoid(gate);
  if (f.is<ops::SwiGlu>()) {
    f.write("out", gate * s * up);
  } else {
    const Exact d = f.in("dout");
    f.write("gate_up", joined({d * up * (s + gate * s * (1 - s)), d * gate * s}, 1));
  }
}

inline void swiglu_cases(Checker& c) {
  const Operand y = c.tokens(c.sizes.width);
  const Operand gate_up = c.tokens(2 * c.sizes.width);
  c.run<ops::SwiGlu>({.gate_up = gate_up, .out = y});
  c.run<ops::SwiGluBackward>({.gate_up = gate_up, .dout = y});
}

inline OpChecks swiglu_checks() {
  return {{{ops::SwiGlu::kName, swiglu}, {ops::SwiGluBackward::kName, swiglu}}, swiglu_cases};
}

}  // namespace trimtab::checks
