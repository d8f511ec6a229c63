#pragma once

#include "kernels/check/catalog.h"
#include "kernels/check/ops/residual.h"
#include "ops/kinds/norm.h"

namespace trimtab::checks {

/// With a row for each head.
inline Exact split_heads(const Exact& x, int64_t width) {
  return x.moved([=](const at::Tensor& t) { return t.reshape({t.numel() / width, width}); });
}

inline Exact centred(const Formula& f, const Exact& x) {
  const bool centres = f.is<ops::LayerNorm, ops::LayerNormBackward>();
  return centres ? x - row_mean(x) : x;
}

inline Exact heads(const Formula& f, const Exact& x) {
  return split_heads(x, f.values("weight").size(1));
}

inline void norm(Formula& f) {
  Exact x = f.in("x");
  if (f.is<ops::ResidualNorm>()) {
    x = residual_sum(f);
    f.write("x", x);
    x = x.kept_as(f.dtype("x"));
  }
  x = centred(f, heads(f, x));
  const Exact rstd = power(row_mean(x * x) + f.attrs<NormAttrs>().epsilon, -0.5);
  const Exact y = x * rstd * f.in("weight");
  f.write("rstd", rstd);
  f.write("y", f.is<ops::LayerNorm>() ? y + f.in("bias") : y);
}

inline void norm_backward(Formula& f) {
  const Exact rstd = split_heads(f.in("rstd"), 1);
  const Exact unit = centred(f, heads(f, f.in("x"))) * rstd;
  const Exact dy = heads(f, f.in("dy"));
  const Exact dunit = dy * f.in("weight");
  f.write("dx", f.with_addend((centred(f, dunit) - unit * row_mean(dunit * unit)) * rstd));
  if (f.has("dweight")) f.add_to("dweight", Terms::rows_of(dy * unit));
}

inline void norm_cases(Checker& c) {
  const Operand x = c.tokens(c.sizes.width);
  const Operand y = c.tokens(c.sizes.width);
  const Operand weight = c.fixed(1, c.sizes.width);
  const Operand bias = c.fixed(1, c.sizes.width);
  c.run<ops::RmsNorm>({.x = x, .weight = weight, .y = y, .rstd = c.per_token()}, {0.01F});
  c.run<ops::ResidualNorm>(
      {.x = x, .bias = bias, .addend = y, .weight = weight, .y = y, .rstd = c.per_token()},
      {0.01F});
  c.run<ops::LayerNorm>({.x = x, .weight = weight, .y = y, .rstd = c.per_token(), .bias = bias},
                        {0.01F});
  const OperandsOf<ops::RmsNormBackward, Operand> backward{.dy = y,
                                                           .x = x,
                                                           .weight = weight,
                                                           .rstd = c.per_token(),
                                                           .addend = c.tokens(c.sizes.width),
                                                           .dx = x,
                                                           .dweight = bias};
  c.run<ops::RmsNormBackward>(backward);
  c.run<ops::LayerNormBackward>(backward);
  const Operand of_head = c.fixed(1, c.sizes.head_dim);
  const Operand rstd = c.per_token(c.sizes.width / c.sizes.head_dim);
  c.run<ops::HeadNorm>({.x = x, .weight = of_head, .y = y, .rstd = rstd}, {0.01F});
  c.run<ops::HeadNormBackward>({.dy = y,
                                .x = x,
                                .weight = of_head,
                                .rstd = rstd,
                                .addend = c.tokens(c.sizes.width),
                                .dx = x,
                                .dweight = c.fixed(1, c.sizes.head_dim)});
}

inline OpChecks norm_checks() {
  return {{{ops::RmsNorm::kName, norm},
           {ops::ResidualNorm::kName, norm},
           {ops::RmsNormBackward::kName, norm_backward},
           {ops::HeadNorm::kName, norm},
           {ops::HeadNormBackward::kName, norm_backward},
           {ops::LayerNorm::kName, norm},
           {ops::LayerNormBackward::kName, norm_backward}},
          norm_cases};
}

}  // namespace trimtab::checks
