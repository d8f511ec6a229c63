#pragma once

// The product on one thread, which matmuls and attention are made of. It works on 32-bit words:
// numbers widened to fp32, or pairs of bf16 numbers that follow each other in the sum, the first in
// the low half. Sums are fp32 either way.

#include "kernels/cpu/isa/vector.h"
#include "ops/cpu_tiles.h"

namespace trimtab::cpu::TRIMTAB_ISA {

/// The sums of a strip of rows and a panel of columns fill 12 of AVX2's 16 registers, or 24 of 32.
inline constexpr int64_t kStrip = 6;
inline constexpr int64_t kPanel = kLanes == 8 ? 16 : 4 * kLanes;
static_assert(cpu_tile::kWidestPanel % kPanel == 0 && cpu_tile::kRows % kStrip == 0);

constexpr int64_t numbers_in_word(Bf16Method method) { return method == Bf16Method::Widen ? 1 : 2; }

/// Any other mix of dtypes is widened.
constexpr Bf16Method method_for(DType a, DType b, Bf16Method of_set) {
  return a == DType::BF16 && b == DType::BF16 ? of_set : Bf16Method::Widen;
}

/// A right operand: kPanel words of each step of depth after another, then the next panel. Zeros
/// pad the last vector.
struct Panels {
  float* data = nullptr;
  int64_t stride = 0;  ///< From one panel to the next.
  Bf16Method method = Bf16Method::Widen;

  /// Not yet filled.
  static Panels in(const Scratch& scratch, int64_t rows, int64_t cols, Bf16Method method) {
    const int64_t depth = ceil_div(rows, numbers_in_word(method));
    return {scratch.matrix(depth, round_up(cols, kPanel)).row<float>(0), depth * kPanel, method};
  }

  /// What is left from a row at which a word starts, and a column at which a panel does.
  [[nodiscard]] Panels from(int64_t row, int64_t col) const {
    return {data + col / kPanel * stride + row / numbers_in_word(method) * kPanel, stride, method};
  }
};

/// A left operand, whose word (i, p) lies i rows and p steps of depth from the start.
struct Strips {
  const float* data;
  int64_t depth;
  int64_t row_step;
  int64_t depth_step = 1;
};

/// Copies a matrix of any dtype, or its transpose, to a place in the panels.
void pack_into(const Panels& panels, int64_t first_row, int64_t first_col, const Matrix& b,
               bool transposed);
Panels pack_panels(const Matrix& b, bool transposed, Bf16Method method, const Scratch& scratch);

/// Copies a matrix of any dtype, or its transpose, into scratch.
Strips pack_strips(const Matrix& a, bool transposed, Bf16Method method, const Scratch& scratch);
/// The same, but leaves the matrix where it lies if it consists of such words.
Strips strips_of(const Matrix& a, bool transposed, Bf16Method method, const Scratch& scratch);

/// out = alpha a b, or with `adding` that much more than it was. `out` is fp32.
void multiply_panels(const Strips& a, const Panels& b, const Matrix& out, float alpha, bool adding);

}  // namespace trimtab::cpu::TRIMTAB_ISA
