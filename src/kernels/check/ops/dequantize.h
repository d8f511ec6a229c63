#pragma once

#include <ATen/TensorOperators.h>

#include "kernels/check/catalog.h"
#include "ops/kinds/dequantize.h"

namespace trimtab::checks {

inline Exact unpacked(const at::Tensor& packed, const PackedLayout& layout) {
  const at::Tensor words = packed.flatten().view(at::kFloat);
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
          : floats(PackedLayout::kByteLevels, bytes(layout.scales(), block)) *
                    floats(layout.nested_scales(), element.floor_divide(layout.nested_block)) +
                floats(PackedLayout::kOffset, index_range(0, 1));
  if (layout.byte_codes())
    return floats(PackedLayout::kByteLevels, bytes(PackedLayout::kCodes, element)) * scale;
  const at::Tensor code = bytes(PackedLayout::kCodes, element.floor_divide(2))
                              .bitwise_right_shift(4 - 4 * element.remainder(2))
                              .bitwise_and(15);
  return floats(PackedLayout::kLevels, code) * scale;
}

inline void dequantize(Formula& f) {
  f.write("out", unpacked(f.values("packed"), f.attrs<PackedLayout>()));
}

inline void dequantize_cases(Checker& c) {
  const int64_t size = c.sizes.tokens * c.sizes.width;
  for (const PackedLayout& layout :
       {PackedLayout{size, 64}, {size, 64, 512}, {size, 2, 2}, {size, 128, 0, PackedFormat::Fp8}}) {
    c.run<ops::Dequantize>({.packed = random_packed(layout, c.random),
                            .out = c.fixed(c.sizes.tokens, c.sizes.width, c.dtype)},
                           layout);
  }
}

inline OpChecks dequantize_checks() {
  return {{{ops::Dequantize::kName, dequantize}}, dequantize_cases};
}

}  // namespace trimtab::checks
