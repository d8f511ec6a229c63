// A matmul of a few tokens with weights, whose time goes to reading those. So they are not packed:
// each result is a dot product of two rows as they lie.

#include <array>

#include "kernels/cpu/isa/multiply.h"

namespace trimtab::cpu::TRIMTAB_ISA {
namespace {

using cpu_tile::kLines;

constexpr int64_t kMostRows = 12;
constexpr int kRowsAtOnce = kLanes == 16 ? 4 : 2;
constexpr int kLinesAtOnce = 4;

/// For each row of a, its products with some lines of b.
using Sums = std::array<std::array<float, kLines>, kMostRows>;

/// A line past b's last repeats that.
template <class A, class B, int kRows>
void add_dots(const Matrix& a, int64_t row, const Matrix& b, int64_t line, Sums& sums) {
  const B* lines[kLinesAtOnce];
  Vec dots[kRows][kLinesAtOnce];
  for (int n = 0; n < kLinesAtOnce; ++n) {
    lines[n] = b.row<B>(std::min(line + n, b.rows - 1));
    for (int m = 0; m < kRows; ++m) dots[m][n] = Vec(0);
  }
  const A* rows = a.row<A>(row);
  const int64_t stride = a.stride;
  const int64_t ahead = 2 * kLinesAtOnce * b.stride;
  for_vectors(a.cols, [&](int64_t j, auto lanes) C10_ALWAYS_INLINE_ATTRIBUTE {
    Vec x[kRows];
    for (int m = 0; m < kRows; ++m) x[m] = load(rows + m * stride + j, lanes);
    for (int n = 0; n < kLinesAtOnce; ++n) {
      __builtin_prefetch(lines[n] + ahead + j);
      const Vec w = load(lines[n] + j, lanes);
      for (int m = 0; m < kRows; ++m) dots[m][n] = at::vec::fmadd(x[m], w, dots[m][n]);
    }
  });
  for (int m = 0; m < kRows; ++m) {
    for (int n = 0; n < kLinesAtOnce; ++n)
      sums[index_of(row + m)][index_of(line + n)] += sum_lanes(dots[m][n]);
  }
}

void add_dots(const Matrix& a, const Matrix& b, Sums& sums) {
  with_type(a.dtype, [&]<class A>(A) {
    with_type(b.dtype, [&]<class B>(B) {
      for (int64_t line = 0; line < b.rows; line += kLinesAtOnce) {
        int64_t row = 0;
        for (; row + kRowsAtOnce <= a.rows; row += kRowsAtOnce)
          add_dots<A, B, kRowsAtOnce>(a, row, b, line, sums);
        for (; row < a.rows; ++row) add_dots<A, B, 1>(a, row, b, line, sums);
      }
    });
  });
}

void multiply_lines(const Gemm& gemm, const Fusion& fusion, int64_t first, int thread) {
  const Matrix& a = gemm.a;
  const int64_t lines = std::min(kLines, gemm.out.cols - first);
  Sums sums{};
  if (!fusion.make_b) add_dots(a, gemm.b.row_block(first, lines), sums);
  for (int64_t k = 0; fusion.make_b && k < a.cols; k += cpu_tile::kDepth) {
    const Matrix made = fusion.staging.share(thread, gemm.threads)
                            .matrix(lines, std::min(cpu_tile::kDepth, a.cols - k), gemm.b.dtype);
    fusion.make_b(first, k, made);
    add_dots(a.block(0, a.rows, k, made.cols), made, sums);
  }
  with_type(gemm.out.dtype, [&]<class T>(T) {
    for (int64_t i = 0; i < a.rows; ++i) {
      for_vectors(lines, [&](int64_t j, auto lanes) {
        Vec sum = load(sums[index_of(i)].data() + j, lanes) * Vec(gemm.attrs.alpha);
        if (gemm.bias) sum = sum + load(gemm.bias.row<float>(0) + first + j, lanes);
        if (gemm.addend) sum = sum + load(gemm.addend.row<T>(i) + first + j, lanes);
        store(gemm.out.row<T>(i) + first + j, sum, lanes);
      });
    }
  });
}

}  // namespace

bool multiply_thin(const Gemm& gemm, const Fusion& fusion) {
  const MatmulAttrs& attrs = gemm.attrs;
  if (!attrs.thin || attrs.transpose_a || !attrs.transpose_b || gemm.a.rows > kMostRows)
    return false;
  const int64_t blocks = ceil_div(gemm.out.cols, kLines);
  const int64_t tasks = std::min<int64_t>(blocks, gemm.threads);
  parallel_tasks(tasks, gemm.threads, [&](int64_t task, int thread) {
    const auto [first, count] = Cut::of(blocks, tasks, task);
    for (int64_t i = first; i < first + count; ++i)
      multiply_lines(gemm, fusion, i * kLines, thread);
  });
  return true;
}

}  // namespace trimtab::cpu::TRIMTAB_ISA
