#pragma once

#include "kernels/check/catalog.h"
#include "ops/kinds/convolution.h"

namespace trimtab::checks {

/// For each token, the one `back` before it in its row, or after it; zeros where there is none.
inline Exact neighbours(const Formula& f, int64_t back, bool after) {
  const at::Tensor x = f.in("in").value;
  const at::Tensor has_one_before = f.values("positions").ge(back);
  return Exact::given(after ? x.mul(has_one_before).roll(-back, 0)
                            : x.roll(back, 0).mul(has_one_before));
}

inline void convolution(Formula& f) {
  const at::Tensor filters = f.values("weight").reshape({f.values("in").size(1), -1});
  const auto term = [&](int64_t back) {
    return Terms::of(neighbours(f, back, f.attrs<ConvolutionAttrs>().transposed) *
                     Exact::given(filters.select(1, -1 - back)));
  };
  Terms terms = f.has("bias") ? term(0) + Terms::of(f.in("bias")) : term(0);
  for (int64_t back = 1; back < filters.size(1); ++back) terms = terms + term(back);
  f.write("out", terms.total());
}

inline void convolution_gradient(Formula& f) {
  std::vector<Exact> taps;
  for (int64_t back = f.values("dweight").size(1) / f.values("in").size(1); back-- > 0;)
    taps.push_back(Terms::rows_of(neighbours(f, back, /*after=*/false) * f.in("dout")).total());
  f.add_to(
      "dweight",
      Terms::of(joined(taps, 0).moved([](const at::Tensor& t) { return t.t().reshape({1, -1}); })));
}

inline void convolution_cases(Checker& c) {
  const Operand x = c.tokens(c.sizes.width);
  const Operand positions = c.packed_rows().positions;
  const Operand weight = c.fixed(1, 4 * c.sizes.width);
  c.run<ops::Convolution>({.in = x,
                           .positions = positions,
                           .weight = weight,
                           .bias = c.fixed(1, c.sizes.width),
                           .out = x});
  c.run<ops::Convolution>({.in = x, .positions = positions, .weight = weight, .out = x},
                          {.transposed = true});
  c.run<ops::ConvolutionGradient>(
      {.in = x, .positions = positions, .dout = c.tokens(c.sizes.width), .dweight = weight});
}

inline OpChecks convolution_checks() {
  return {{{ops::Convolution::kName, convolution},
           {ops::ConvolutionGradient::kName, convolution_gradient}},
          convolution_cases};
}

}  // namespace trimtab::checks
