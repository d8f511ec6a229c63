#include "kernels/cpu/isa/panels.h"

#include <array>
#include <cstring>
#include <tuple>

namespace trimtab::cpu::TRIMTAB_ISA {
namespace {

constexpr int64_t kVectors = kPanel / kLanes;
constexpr int64_t kLineBytes = 64;
constexpr int kToL2 = 2;

/// Asks for the cache lines of `count` elements.
template <int kLocality = 3, class T>
C10_ALWAYS_INLINE void prefetch(const T* data, int64_t count) {
  for (int64_t j = 0; j < count; j += kLineBytes / int64_t{sizeof(T)})
    __builtin_prefetch(data + j, 0, kLocality);
}

/// One strip by one panel, with all sums in registers. A strip of fewer `rows` repeats its last.
C10_NOINLINE void multiply_whole(const Strips& a, int64_t rows, const float* panel, float* out,
                                 int64_t stride, float alpha, bool adding) {
  const float* in[kStrip];
  Vec sums[kStrip][kVectors];
#pragma GCC unroll 6
  for (int64_t r = 0; r < kStrip; ++r) {
    in[r] = a.data + std::min(r, rows - 1) * a.row_step;
    for (Vec& sum : sums[r]) sum = Vec(0);
    prefetch(out + r * stride, kPanel);
  }
  const int64_t step = a.depth_step;
  const float* const end = panel + a.depth * kPanel;
#pragma GCC unroll 4
  for (int64_t p = 0; panel != end; p += step, panel += kPanel) {
    Vec b[kVectors];
#pragma GCC unroll 4
    for (int64_t v = 0; v < kVectors; ++v) b[v] = Vec::loadu(panel + v * kLanes);
#pragma GCC unroll 6
    for (int64_t r = 0; r < kStrip; ++r) {
      const Vec factor(in[r][p]);
#pragma GCC unroll 4
      for (int64_t v = 0; v < kVectors; ++v) sums[r][v] = at::vec::fmadd(factor, b[v], sums[r][v]);
    }
  }
#pragma GCC unroll 6
  for (int64_t r = 0; r < kStrip; ++r) {
#pragma GCC unroll 4
    for (int64_t v = 0; v < kVectors; ++v) {
      float* result = out + r * stride + v * kLanes;
      at::vec::fmadd(sums[r][v], Vec(alpha), adding ? Vec::loadu(result) : Vec(0)).store(result);
    }
  }
}

/// The same where the result has fewer rows or columns.
void multiply_edge(const Strips& a, const float* panel, const Matrix& out, float alpha,
                   bool adding) {
  float padded[kStrip * kPanel] = {};
  for (int64_t r = 0; adding && r < out.rows; ++r)
    std::copy_n(out.row<float>(r), out.cols, padded + r * kPanel);
  multiply_whole(a, out.rows, panel, padded, kPanel, alpha, adding);
  for (int64_t r = 0; r < out.rows; ++r)
    std::copy_n(padded + r * kPanel, out.cols, out.row<float>(r));
}

/// A strip stays in the L1 cache while all the panels pass by.
void multiply_block(Strips a, const Panels& b, const Matrix& out, float alpha, bool adding) {
  // Pieces of longer rows are fetched a strip ahead, one row for each panel.
  const bool scattered = a.row_step >= 2 * a.depth;
  for (int64_t i = 0; i < out.rows; i += kStrip, a.data += a.strip_step) {
    const int64_t rows = std::min(kStrip, out.rows - i);
    const float* panel = b.data;
    for (int64_t j = 0; j < out.cols; j += kPanel, panel += b.stride) {
      if (const int64_t r = kStrip + j / kPanel;
          scattered && r < std::min(2 * kStrip, out.rows - i))
        prefetch<kToL2>(a.data + r * a.row_step, a.depth);
      if (rows == kStrip && j + kPanel <= out.cols) {
        multiply_whole(a, rows, panel, out.row<float>(i) + j, out.stride, alpha, adding);
      } else {
        multiply_edge(a, panel, out.block(i, rows, j, std::min(kPanel, out.cols - j)), alpha,
                      adding);
      }
    }
  }
}

/// The rows of a block are short and far apart, which the processor does not foresee.
constexpr int64_t kRowsAhead = 8;

template <class T>
void pack_rows(const Matrix& b, float* panels) {
  const int64_t depth = b.rows;
  const int64_t whole = b.cols / kPanel * kPanel;
  for (int64_t p = 0; p < depth; ++p) {
    const T* in = b.row<T>(p);
    prefetch(b.row<T>(std::min(p + kRowsAhead, depth - 1)), b.cols);
    float* out = panels + p * kPanel;
    for (int64_t j = 0; j < whole; j += kPanel, out += depth * kPanel) {
      for (int64_t v = 0; v < kPanel; v += kLanes) load(in + j + v, Whole{}).store(out + v);
    }
    for (int64_t j = 0; whole < b.cols && j < kPanel; ++j)
      out[j] = whole + j < b.cols ? static_cast<float>(in[whole + j]) : 0;
  }
}

/// Writes the transpose of kLanes by kLanes elements into a panel.
template <class T>
C10_ALWAYS_INLINE void transpose_square(const T* in, int64_t stride, float* out) {
  at::vec::VectorizedN<float, kLanes> square;
  for (int i = 0; i < kLanes; ++i) square[i] = load(in + i * stride, Whole{});
#ifdef CPU_CAPABILITY_AVX2
  at::vec::transpose_block(square);
#else
  for (int round = 1; round < kLanes; round *= 2) {
    const auto old = square;
    for (int i = 0; i < kLanes / 2; ++i)
      std::tie(square[2 * i], square[2 * i + 1]) =
          at::vec::interleave2(old[i], old[i + kLanes / 2]);
  }
#endif
  for (int i = 0; i < kLanes; ++i) square[i].store(out + i * kPanel);
}

template <class T>
void pack_columns(const Matrix& b, float* panels) {
  const int64_t depth = b.cols;
  const int64_t stride = b.stride;
  for (int64_t j = 0; j < round_up(b.rows, kPanel); j += kLanes) {
    float* out = panels + j / kPanel * kPanel * depth + j % kPanel;
    const int64_t whole = j + kLanes <= b.rows ? depth / kLanes * kLanes : 0;
    const bool more = j + 2 * int64_t{kLanes} <= b.rows;
    for (int64_t p = 0; p < whole; p += kLanes) {
      const T* in = b.row<T>(j) + p;
      if (more && p * int64_t{sizeof(T)} % kLineBytes == 0) {
        for (int64_t i = 0; i < kLanes; ++i) prefetch(in + (kLanes + i) * stride, 1);
      }
      transpose_square(in, stride, out + p * kPanel);
    }
    for (int64_t p = whole; p < depth; ++p) {
      for (int64_t i = 0; i < kLanes; ++i)
        out[p * kPanel + i] = j + i < b.rows ? static_cast<float>(b.row<T>(j + i)[p]) : 0;
    }
  }
}

/// Each strip of the transpose gets kStrip elements of each row after another.
template <class T>
void pack_column_strips(const Matrix& a, float* strips) {
  const int64_t depth = a.rows;
  const int64_t whole = a.cols / kStrip * kStrip;
  for (int64_t p = 0; p < depth; ++p) {
    const T* in = a.row<T>(p);
    prefetch(a.row<T>(std::min(p + kRowsAhead, depth - 1)), a.cols);
    float* out = strips + p * kStrip;
    for (int64_t i = 0; i < whole; i += kStrip, out += depth * kStrip) {
      std::array<T, kStrip> values;
      std::memcpy(values.data(), in + i, sizeof values);
      for (int64_t r = 0; r < kStrip; ++r) out[r] = static_cast<float>(values[r]);
    }
    for (int64_t i = whole; i < a.cols; ++i) out[i - whole] = static_cast<float>(in[i]);
  }
}

}  // namespace

Panels pack_panels(const Matrix& b, bool transposed, const Scratch& scratch) {
  const auto [depth, cols] = transposed ? std::pair{b.cols, b.rows} : std::pair{b.rows, b.cols};
  float* panels = scratch.matrix(depth, round_up(cols, kPanel)).row<float>(0);
  with_type(b.dtype, [&]<class T>(T) { (transposed ? pack_columns<T> : pack_rows<T>)(b, panels); });
  return {panels, depth * kPanel};
}

Strips pack_strips(const Matrix& a, bool transposed, const Scratch& scratch) {
  if (!transposed) {
    const Matrix wide = scratch.matrix(a.rows, a.cols);
    convert(a, wide);
    return Strips::of(wide);
  }
  float* strips = scratch.matrix(a.rows, round_up(a.cols, kStrip)).row<float>(0);
  with_type(a.dtype, [&]<class T>(T) { pack_column_strips<T>(a, strips); });
  return {strips, a.rows, a.rows * kStrip, 1, kStrip};
}

void multiply_panels(const Strips& a, const Panels& b, const Matrix& out, float alpha,
                     bool adding) {
  for (int64_t p = 0; p < a.depth; p += cpu_tile::kDepth) {
    Strips part = a;
    part.data += p * a.depth_step;
    part.depth = std::min(cpu_tile::kDepth, a.depth - p);
    for (int64_t j = 0; j < out.cols; j += cpu_tile::kWidth) {
      multiply_block(part, b.from(p, j),
                     out.block(0, out.rows, j, std::min(cpu_tile::kWidth, out.cols - j)), alpha,
                     adding || p > 0);
    }
  }
}

}  // namespace trimtab::cpu::TRIMTAB_ISA
