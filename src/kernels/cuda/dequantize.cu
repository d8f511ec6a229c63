// NF4 weights to real numbers. The format is in ops/nf4.h.

#include <bit>
#include <numeric>

#include "kernels/cuda/device.h"
#include "ops/kinds/dequantize.h"

namespace trimtab::cuda::TRIMTAB_PLATFORM {
namespace {

/// An Nf4Layout, without the divisions.
struct Places {
  int64_t scales;
  int64_t nested_scales;  ///< 0 without nesting.
  unsigned block_bits;
  unsigned nested_bits;
};

__device__ unsigned byte_of(const Matrix& packed, int64_t word, int64_t index) {
  return static_cast<const std::uint8_t*>(packed.data)[4 * word + index];
}

__device__ float scale_of(const Matrix& packed, const Places& places, int64_t j) {
  const auto number = [&](int64_t word) { return element<float>(packed, 0, word); };
  const auto group = [&](unsigned bits) {
    return static_cast<int64_t>(static_cast<std::uint64_t>(j) >> bits);
  };
  const int64_t block = group(places.block_bits);
  if (places.nested_scales == 0) return number(places.scales + block);
  // The intrinsic keeps the product from being fused into the sum, which would skip its rounding.
  return __fmul_rn(number(Nf4Layout::kNestedLevels + byte_of(packed, places.scales, block)),
                   number(places.nested_scales + group(places.nested_bits))) +
         number(Nf4Layout::kOffset);
}

/// A pack lies inside one block.
template <class T, int N>
__global__ void dequantize_kernel(Matrix packed, Matrix out, Places places) {
  for_own_packs<N>(1, out.cols, [&](int64_t i, int64_t j) {
    const auto levels = Floats<N>::of([&](int n) {
      const unsigned pair = byte_of(packed, Nf4Layout::kCodes, j / 2 + n / 2);
      const bool first = (N == 1 ? j : n) % 2 == 0;
      return element<float>(packed, 0, Nf4Layout::kLevels + (first ? pair / 16 : pair % 16));
    });
    store<T>(out, i, j, levels * scale_of(packed, places, j));
  });
}

void dequantize(const CallOf<ops::Dequantize>& call) {
  const auto& layout = call.attrs;
  const Matrix out = call.out.block(0, 1, 0, layout.elements);
  const auto bits = [](int64_t size) {
    return static_cast<unsigned>(std::countr_zero(static_cast<std::uint64_t>(size)));
  };
  const Places places{layout.scales(), layout.nested_block > 0 ? layout.nested_scales() : 0,
                      bits(layout.block), bits(layout.nested_block)};
  with_pack(std::gcd(layout.elements, layout.block), {out}, [&]<class T, int N>(Pack<T, N>) {
    launch(dequantize_kernel<T, N>, thread_per_pack(1, out.cols / N), call.stream, call.packed, out,
           places);
  });
}

}  // namespace

void fuse_dequantize_kernel(KernelSet& set) { set.fuse<ops::Dequantize>(dequantize); }

}  // namespace trimtab::cuda::TRIMTAB_PLATFORM
