#pragma once

#include <ATen/TensorOperators.h>

#include "kernels/check/catalog.h"
#include "ops/kinds/matmul.h"

namespace trimtab::checks {

inline void matmul(Formula& f) {
  const auto [transpose_a, transpose_b, alpha, thin] = f.attrs<MatmulAttrs>();
  const Exact a = f.in("a");
  const Exact b = f.in("b");
  Terms terms = Terms::of(Exact::given((transpose_a ? a.value.t() : a.value) * alpha),
                          transpose_b ? b.transposed() : b);
  if (f.has("bias")) {
    const Exact bias = f.in("bias").kept_as(f.narrow());
    terms = terms + Terms::of(f.has("addend") ? (bias + f.in("addend")).kept_as(f.narrow()) : bias);
  } else if (f.has("addend")) {
    terms = terms + Terms::of(f.in("addend"));
  }
  f.write("out", terms.total());
}

inline DType matmul_narrow(const Example& example) { return example["out"].dtype; }

/// A layer's forward, with a frozen weight that may be narrower, and its two gradients.
inline Operand first_tokens(Operand x, int64_t count) {
  x.values = x.values.slice(0, 0, count);
  return x;
}

inline void matmul_cases(Checker& c) {
  const Operand x = c.tokens(c.sizes.width);
  const Operand y = c.tokens(c.sizes.head_dim);
  const Operand frozen =
      c.fixed(c.sizes.head_dim, c.sizes.width, c.dtype == DType::F32 ? DType::BF16 : c.dtype);
  const Operand gradient = c.fixed(c.sizes.head_dim, c.sizes.width);
  c.run<ops::Matmul>(
      {.a = x, .b = frozen, .bias = c.fixed(1, c.sizes.head_dim), .addend = y, .out = y},
      {.transpose_b = true});
  c.run<ops::Matmul>({.a = first_tokens(x, 7),
                      .b = frozen,
                      .bias = c.fixed(1, c.sizes.head_dim),
                      .addend = first_tokens(y, 7),
                      .out = first_tokens(y, 7)},
                     {.transpose_b = true, .alpha = 0.5F, .thin = true});
  c.run<ops::Matmul>({.a = y, .b = c.fixed(c.sizes.head_dim, c.sizes.width, c.dtype), .out = x});
  c.run<ops::Matmul>({.a = y, .b = x, .addend = in_place(gradient), .out = gradient},
                     {.transpose_a = true, .alpha = 0.5F});
}

inline OpChecks matmul_checks() {
  return {{{ops::Matmul::kName, matmul, matmul_narrow}}, matmul_cases};
}

}  // namespace trimtab::checks
