#pragma once

// What the kernel sets share of a matmul: its description, and how it is tiled.

#include <algorithm>

#include "kernels/call.h"
#include "ops/kinds/matmul.h"

namespace trimtab {

using Gemm = CallOf<ops::Matmul>;

inline int64_t depth_of(const Gemm& gemm) {
  return gemm.attrs.transpose_a ? gemm.a.rows : gemm.a.cols;
}

/// A block of an operand, by its place in the product.
inline Matrix block_of(const Matrix& matrix, bool transposed, int64_t i, int64_t height, int64_t j,
                       int64_t width) {
  return transposed ? matrix.block(j, width, i, height) : matrix.block(i, height, j, width);
}

/// Runs a matmul of a program that is planned for a GPU, as one cuBLAS call if the dtypes allow.
void gpu_gemm(const Gemm& gemm);

/// Runs a matmul of any dtypes as fp32 matmuls of bounded size. The bound caps the buffers that
/// BLAS takes for itself, which lie outside the plan. Narrow tiles are widened into its
/// scratch: CPUs without bf16 instructions multiply bf16 many times slower than
/// they widen it.
///
/// `Set` provides `convert(in, out)`; `start(tile, addend, bias)`, which fills an fp32 tile with
/// the sum of those that are given; and `multiply(a, b, out, attrs, beta)` in fp32.
template <class Set>
void tiled_gemm(const Gemm& gemm) {
  const bool narrow_out = gemm.out.dtype != DType::F32;
  const int64_t depth = depth_of(gemm);

  const auto widened = [](const Matrix& block, const Scratch& scratch) {
    if (block.dtype == DType::F32) return block;
    const Matrix wide = scratch.matrix(block.rows, block.cols);
    Set::convert(block, wide);
    return wide;
  };

  for (int64_t m0 = 0; m0 < gemm.out.rows; m0 += tile::kGemmM) {
    const int64_t m = std::min(tile::kGemmM, gemm.out.rows - m0);
    Matrix a;
    for (int64_t n0 = 0; n0 < gemm.out.cols; n0 += tile::kGemmN) {
      const int64_t n = std::min(tile::kGemmN, gemm.out.cols - n0);
      const Matrix out = gemm.out.block(m0, m, n0, n);
      const Matrix sum = narrow_out ? gemm.scratch.tiles.out.matrix(m, n) : out;
      const Matrix addend = gemm.addend.block(m0, m, n0, n);
      const bool started = addend || gemm.bias || depth == 0;
      if (started && (addend.data != sum.data || gemm.bias))
        Set::start(sum, addend, gemm.bias.block(0, 1, n0, n));
      for (int64_t k0 = 0; k0 < depth; k0 += tile::kGemmK) {
        const int64_t k = std::min(tile::kGemmK, depth - k0);
        if (n0 == 0 || k < depth)
          a = widened(block_of(gemm.a, gemm.attrs.transpose_a, m0, m, k0, k), gemm.scratch.tiles.a);
        const Matrix b =
            widened(block_of(gemm.b, gemm.attrs.transpose_b, k0, k, n0, n), gemm.scratch.tiles.b);
        Set::multiply(a, b, sum, gemm.attrs, started || k0 > 0 ? 1.0F : 0.0F);
      }
      if (narrow_out) Set::convert(sum, out);
    }
  }
}

}  // namespace trimtab
