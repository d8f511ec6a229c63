#pragma once

#include "kernels/check/ops/dequantize.h"
#include "ops/kinds/nf4_matmul.h"

namespace trimtab::checks {

inline void nf4_matmul(Formula& f) {
  const auto& attrs = f.attrs<Nf4MatmulAttrs>();
  const int64_t depth = f.values("a").size(1);
  const Exact b = unpacked(f, attrs.layout).kept_as(f.dtype("a")).moved([&](const at::Tensor& t) {
    return attrs.transpose_b ? t.view({-1, depth}).t() : t.view({depth, -1});
  });
  Terms terms = Terms::of(f.in("a"), b);
  for (const char* name : {"bias", "addend"}) {
    if (f.has(name)) terms = terms + Terms::of(f.in(name));
  }
  f.write("out", terms.total());
}

inline void nf4_matmul_cases(Checker& c) {
  const Operand x = c.tokens(c.sizes.width);
  const Operand y = c.tokens(c.sizes.head_dim);
  const Nf4Layout layout{c.sizes.head_dim * c.sizes.width, 64, 256};
  const Operand packed = random_nf4(layout, c.random);
  c.run<ops::Nf4Matmul>(
      {.a = x, .packed = packed, .bias = c.fixed(1, c.sizes.head_dim), .addend = y, .out = y},
      {layout, /*transpose_b=*/true});
  c.run<ops::Nf4Matmul>({.a = y, .packed = packed, .out = x}, {layout});
}

inline OpChecks nf4_matmul_checks() {
  return {{{ops::Nf4Matmul::kName, nf4_matmul}}, nf4_matmul_cases};
}

}  // namespace trimtab::checks
