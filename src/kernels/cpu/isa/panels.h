#pragma once

// The fp32 product on one thread, which matmuls and attention are made of. Its right operand is
// first laid out in panels, and widened in the same pass.

#include "kernels/cpu/isa/vector.h"
#include "ops/cpu_tiles.h"

namespace trimtab::cpu::TRIMTAB_ISA {

/// The sums of a strip of rows and a panel of columns fill 12 of AVX2's 16 registers, or 24 of 32.
inline constexpr int64_t kStrip = 6;
inline constexpr int64_t kPanel = kLanes == 8 ? 16 : 4 * kLanes;
static_assert(cpu_tile::kWidestPanel % kPanel == 0 && cpu_tile::kRows % kStrip == 0);

/// A right operand: kPanel columns of each row after another, then the next panel. Zeros pad the
/// last.
struct Panels {
  const float* data = nullptr;
  int64_t stride = 0;  ///< From one panel to the next.

  /// What is left from a row, and from a column at which a panel starts.
  [[nodiscard]] Panels from(int64_t row, int64_t col) const {
    return {data + col / kPanel * stride + row * kPanel, stride};
  }
};

/// A left operand, whose element (i, p) lies `i / kStrip` strips, `i % kStrip` rows and `p` steps
/// of depth from the start.
struct Strips {
  const float* data;
  int64_t depth;
  int64_t strip_step;
  int64_t row_step;
  int64_t depth_step;

  /// An fp32 matrix, or its transpose, where it lies.
  static Strips of(const Matrix& a, bool transposed = false) {
    if (transposed) return {a.row<float>(0), a.rows, kStrip, 1, a.stride};
    return {a.row<float>(0), a.cols, kStrip * a.stride, a.stride, 1};
  }
};

/// These two copy a matrix of any dtype, or its transpose, into scratch.
Panels pack_panels(const Matrix& b, bool transposed, const Scratch& scratch);
Strips pack_strips(const Matrix& a, bool transposed, const Scratch& scratch);

/// out = alpha a b, or with `adding` that much more than it was. `out` is fp32.
void multiply_panels(const Strips& a, const Panels& b, const Matrix& out, float alpha, bool adding);

}  // namespace trimtab::cpu::TRIMTAB_ISA
