#pragma once

#include "kernels/check/catalog.h"
#include "ops/kinds/dora.h"

namespace trimtab::checks {

inline void dora(Formula& f) {
  if (f.is<ops::DoraGains>()) {
    const Exact sums = Terms::rows_of(f.in("products") * f.in("b").transposed()).total();
    const Exact inverse =
        power(f.in("squares") + sums * (2 * f.attrs<ops::DoraGains::Attrs>().scale), -0.5);
    f.write("gains", f.in("magnitude") * inverse);
    f.write("inverse_lengths", inverse);
  } else if (f.is<ops::ScaleColumns>()) {
    f.write("out", f.with_addend(f.in("in") *
                                 (f.in("gains") + f.attrs<ops::ScaleColumns::Attrs>().shift)));
  } else {
    f.add_to("dmagnitude", Terms::rows_of(f.in("z") * f.in("dy") * f.in("inverse_lengths")));
  }
}

inline void dora_cases(Checker& c) {
  const int64_t width = c.sizes.width;
  const Operand x = c.tokens(width);
  const Operand y = c.tokens(width);
  const Operand gains = c.fixed(1, width);
  const Operand squares{c.fixed(1, width).values.abs() + 20};
  c.run<ops::DoraGains>(
      {gains, squares, c.fixed(width, 5, c.dtype), c.fixed(5, width, c.dtype), gains, gains},
      {0.3F});
  c.run<ops::ScaleColumns>({.in = x, .gains = gains, .addend = in_place(y), .out = y}, {-1});
  c.run<ops::ScaleColumns>({.in = x, .gains = gains, .out = y});
  c.run<ops::MagnitudeGradient>({x, y, gains, c.fixed(1, width)});
}

inline OpChecks dora_checks() {
  return {{{ops::DoraGains::kName, dora},
           {ops::ScaleColumns::kName, dora},
           {ops::MagnitudeGradient::kName, dora}},
          dora_cases};
}

}  // namespace trimtab::checks
