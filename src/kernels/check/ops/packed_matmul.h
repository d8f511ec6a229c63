#pragma once

#include "kernels/check/ops/dequantize.h"
#include "kernels/check/ops/matmul.h"
#include "ops/kinds/packed_matmul.h"

namespace trimtab::checks {

inline void packed_matmul(Formula& f) {
  const auto& attrs = f.attrs<PackedMatmulAttrs>();
  const int64_t depth = f.values("a").size(1);
  const Exact b = unpacked(f.values("packed"), attrs.layout)
                      .kept_as(f.dtype("a"))
                      .moved([&](const at::Tensor& t) {
                        return attrs.transpose_b ? t.view({-1, depth}).t() : t.view({depth, -1});
                      });
  Terms terms = Terms::of(f.in("a"), b);
  for (const char* name : {"bias", "addend"}) {
    if (f.has(name)) terms = terms + Terms::of(f.in(name));
  }
  f.write("out", terms.total());
}

inline void packed_matmul_cases(Checker& c) {
  const Operand x = c.tokens(c.sizes.width);
  const Operand y = c.tokens(c.sizes.head_dim);
  const PackedLayout layout{c.sizes.head_dim * c.sizes.width, 64, 256};
  const Operand packed = random_packed(layout, c.random);
  c.run<ops::PackedMatmul>(
      {.a = x, .packed = packed, .bias = c.fixed(1, c.sizes.head_dim), .addend = y, .out = y},
      {layout, /*transpose_b=*/true});
  c.run<ops::PackedMatmul>({.a = first_tokens(x, 5), .packed = packed, .out = first_tokens(y, 5)},
                           {layout, /*transpose_b=*/true, /*thin=*/true});
  c.run<ops::PackedMatmul>({.a = y, .packed = packed, .out = x}, {layout});
}

inline OpChecks packed_matmul_checks() {
  return {{{ops::PackedMatmul::kName, packed_matmul}}, packed_matmul_cases};
}

}  // namespace trimtab::checks
