#pragma once

#include <ATen/TensorOperators.h>

#include "kernels/check/catalog.h"
#include "ops/kinds/dequantize.h"

namespace trimtab::checks {

inline Exact unpacked(const Formula& f, const Nf4Layout& layout) {
  const at::Tensor words = f.values("packed").flatten().view(at::kFloat);
  const at::Tensor element = index_range(0, layout.elements);
  const auto floats = [&](int64_t first, const at::Tensor& index) {
    return Exact::given(words.index_select(0, index + first));
  };
  const auto bytes = [&](int64_t first, const at::Tensor& index) {
    return words.view(at::kByte).index_select(0, index + 4 * first).to(at::kLong);
  };
  const at::Tensor block = element.floor_divide(layout.block);
  const Exact scale =
      layout.nested_block == 0
          ? floats(layout.scales(), block)
          : floats(Nf4Layout::kNestedLevels, bytes(layout.scales(), block)) *
                    floats(layout.nested_scales(), element.floor_divide(layout.nested_block)) +
                floats(Nf4Layout::kOffset, index_range(0, 1));
  const at::Tensor code = bytes(Nf4Layout::kCodes, element.floor_divide(2))
                              .bitwise_right_shift(4 - 4 * element.remainder(2))
                              .bitwise_and(15);
  return floats(Nf4Layout::kLevels, code) * scale;
}

inline void dequantize(Formula& f) { f.write("out", unpacked(f, f.attrs<Nf4Layout>())); }

inline void dequantize_cases(Checker& c) {
  const int64_t size = c.sizes.tokens * c.sizes.width;
  for (const Nf4Layout& layout : {Nf4Layout{size, 64}, {size, 64, 512}, {size, 2, 2}}) {
    c.run<ops::Dequantize>({.packed = random_nf4(layout, c.random),
                            .out = c.fixed(c.sizes.tokens, c.sizes.width, c.dtype)},
                           layout);
  }
}

inline OpChecks dequantize_checks() {
  return {{{ops::Dequantize::kName, dequantize}}, dequantize_cases};
}

}  // namespace trimtab::checks
