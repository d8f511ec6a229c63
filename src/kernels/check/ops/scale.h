#pragma once

#include "kernels/check/catalog.h"
#include "ops/kinds/scale.h"

namespace trimtab::checks {

inline void scale(Formula& f) {
  const Exact scaled = f.in("in") * f.attrs<ScaleAttrs>().scale;
  f.write("out", f.with_addend((f.has("factor") ? scaled * f.in("factor") : scaled) +
                               f.attrs<ScaleAttrs>().shift));
}

inline void scale_cases(Checker& c) {
  const Operand x = c.tokens(c.sizes.width);
  c.run<ops::Scale>({.in = in_place(x), .out = x}, {0.3F, 1});
  c.run<ops::Scale>({.in = x, .factor = c.fixed(1, 1), .addend = c.tokens(c.sizes.width), .out = x},
                    {1.7F});
  c.run<ops::Scale>({.in = in_place(x), .factor = c.per_token(), .out = x});
}

inline OpChecks scale_checks() { return {{{ops::Scale::kName, scale}}, scale_cases}; }

}  // namespace trimtab::checks
