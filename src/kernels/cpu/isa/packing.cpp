// Lays the operands of a product out as panels.h describes them.

#include <tuple>

#include "kernels/cpu/isa/panels.h"

namespace trimtab::cpu::TRIMTAB_ISA {
namespace {

using c10::BFloat16;

// A source shows a matrix as lines of words. `at` gives a vector of them, padded with zeros.

template <class T>
struct Widened {
  Matrix matrix;

  [[nodiscard]] int64_t lines() const { return matrix.rows; }
  [[nodiscard]] int64_t length() const { return matrix.cols; }
  [[nodiscard]] int64_t whole_length() const { return matrix.cols; }
  [[nodiscard]] C10_ALWAYS_INLINE Vec at(int64_t i, int64_t j, auto lanes) const {
    return load(matrix.row<T>(i) + j, lanes);
  }
  C10_ALWAYS_INLINE void prefetch(int64_t i, int64_t j) const {
    __builtin_prefetch(matrix.row<T>(i) + j);
  }
};

/// Neighbours in a row.
struct PairsAcross {
  Matrix matrix;

  [[nodiscard]] int64_t lines() const { return matrix.rows; }
  [[nodiscard]] int64_t length() const { return ceil_div(matrix.cols, 2); }
  [[nodiscard]] int64_t whole_length() const { return matrix.cols / 2; }
  [[nodiscard]] C10_ALWAYS_INLINE Vec at(int64_t i, int64_t j, Whole /*lanes*/) const {
    return Vec::loadu(matrix.row<BFloat16>(i) + 2 * j);
  }
  [[nodiscard]] Vec at(int64_t i, int64_t j, int /*lanes*/) const {
    BFloat16 padded[2 * kLanes] = {};
    std::copy_n(matrix.row<BFloat16>(i) + 2 * j,
                std::min<int64_t>(std::ssize(padded), matrix.cols - 2 * j), padded);
    return Vec::loadu(padded);
  }
  C10_ALWAYS_INLINE void prefetch(int64_t i, int64_t j) const {
    __builtin_prefetch(matrix.row<BFloat16>(i) + 2 * j);
  }
};

/// Neighbours in a column.
struct PairsDown {
  Matrix matrix;

  [[nodiscard]] int64_t lines() const { return ceil_div(matrix.rows, 2); }
  [[nodiscard]] int64_t length() const { return matrix.cols; }
  [[nodiscard]] int64_t whole_length() const { return matrix.cols; }
  [[nodiscard]] C10_ALWAYS_INLINE Vec at(int64_t i, int64_t j, auto lanes) const {
    // Widening puts a number into the high half.
    Bits pairs = bits_of(load(matrix.row<BFloat16>(2 * i) + j, lanes)) >> 16U;
    if (2 * i + 1 < matrix.rows) pairs |= bits_of(load(matrix.row<BFloat16>(2 * i + 1) + j, lanes));
    return from_bits(pairs);
  }
  C10_ALWAYS_INLINE void prefetch(int64_t i, int64_t j) const {
    __builtin_prefetch(matrix.row<BFloat16>(2 * i) + j);
    __builtin_prefetch(matrix.row<BFloat16>(std::min(2 * i + 1, matrix.rows - 1)) + j);
  }
};

template <class Body>
void with_source(const Matrix& matrix, bool sums_across, Bf16Method method, const Body& body) {
  if (method == Bf16Method::Widen) {
    with_type(matrix.dtype, [&]<class T>(T) { body(Widened<T>{matrix}); });
  } else if (sums_across) {
    body(PairsAcross{matrix});
  } else {
    body(PairsDown{matrix});
  }
}

/// The lines of a block are short and far apart, which the processor does not foresee.
constexpr int64_t kLinesAhead = 8;

/// `place(i, j)` is where the vector from word j of line i goes.
void copy_lines(const auto source, const auto place) {
  const int64_t whole = source.whole_length() / kLanes * kLanes;
  for (int64_t i = 0; i < source.lines(); ++i) {
    const int64_t ahead = std::min(i + kLinesAhead, source.lines() - 1);
    for (int64_t j = 0; j < whole; j += kLanes) {
      source.prefetch(ahead, j);
      source.at(i, j, Whole{}).store(place(i, j));
    }
    if (const auto rest = static_cast<int>(source.length() - whole); rest > 0)
      source.at(i, whole, rest).store(place(i, whole));
  }
}

using Square = at::vec::VectorizedN<float, kLanes>;

C10_ALWAYS_INLINE void transpose(Square& square) {
#ifdef CPU_CAPABILITY_AVX2
  at::vec::transpose_block(square);
#else
#pragma GCC unroll 4
  for (int round = 1; round < kLanes; round *= 2) {
    const Square old = square;
#pragma GCC unroll 8
    for (int i = 0; i < kLanes / 2; ++i)
      std::tie(square[2 * i], square[2 * i + 1]) =
          at::vec::interleave2(old[i], old[i + kLanes / 2]);
  }
#endif
}

/// `place(j, i)` is where the vector of word j of the lines from i goes.
void transpose_lines(const auto source, const auto place) {
  const int64_t lines = source.lines();
  for (int64_t i = 0; i < lines; i += kLanes) {
    const int64_t whole = i + kLanes <= lines ? source.whole_length() / kLanes * kLanes : 0;
    const int64_t ahead = i + 2 * int64_t{kLanes} <= lines ? i + kLanes : i;
    Square square;
    for (int64_t j = 0; j < whole; j += kLanes) {
#pragma GCC unroll 16
      for (int n = 0; n < kLanes; ++n) {
        source.prefetch(ahead + n, j);
        square[n] = source.at(i + n, j, Whole{});
      }
      transpose(square);
#pragma GCC unroll 16
      for (int n = 0; n < kLanes; ++n) square[n].store(place(j + n, i));
    }
    for (int64_t j = whole; j < source.length(); j += kLanes) {
      const auto lanes = static_cast<int>(std::min<int64_t>(kLanes, source.length() - j));
      const bool full = j + kLanes <= source.whole_length();
      Square edge(0);
      for (int n = 0; n < std::min<int64_t>(kLanes, lines - i); ++n)
        edge[n] = full ? source.at(i + n, j, Whole{}) : source.at(i + n, j, lanes);
      transpose(edge);
      for (int n = 0; n < lanes; ++n) edge[n].store(place(j + n, i));
    }
  }
}

}  // namespace

void pack_into(const Panels& panels, int64_t first_row, int64_t first_col, const Matrix& b,
               bool transposed) {
  const auto place = [first_col, data = panels.from(first_row, 0).data, stride = panels.stride](
                         int64_t p, int64_t j) {
    const auto col = static_cast<std::uint64_t>(first_col + j);
    return data + col / kPanel * stride + col % kPanel + p * kPanel;
  };
  with_source(b, transposed, panels.method, [&](const auto& source) {
    transposed ? transpose_lines(source, place) : copy_lines(source, place);
  });
}

Panels pack_panels(const Matrix& b, bool transposed, Bf16Method method, const Scratch& scratch) {
  const Panels panels = transposed ? Panels::in(scratch, b.cols, b.rows, method)
                                   : Panels::in(scratch, b.rows, b.cols, method);
  pack_into(panels, 0, 0, b, transposed);
  return panels;
}

Strips pack_strips(const Matrix& a, bool transposed, Bf16Method method, const Scratch& scratch) {
  const int64_t depth = ceil_div(transposed ? a.rows : a.cols, numbers_in_word(method));
  const int64_t stride = cpu_tile::padded_stride(depth);
  float* const data = scratch.matrix(transposed ? a.cols : a.rows, stride).row<float>(0);
  const auto place = [=](int64_t i, int64_t p) { return data + i * stride + p; };
  with_source(a, !transposed, method, [&](const auto& source) {
    transposed ? transpose_lines(source, place) : copy_lines(source, place);
  });
  return {data, depth, stride};
}

Strips strips_of(const Matrix& a, bool transposed, Bf16Method method, const Scratch& scratch) {
  if (a.dtype == DType::F32) {
    return transposed ? Strips{a.row<float>(0), a.rows, 1, a.stride}
                      : Strips{a.row<float>(0), a.cols, a.stride};
  }
  const bool in_words = a.cols % 2 == 0 && a.stride % 2 == 0 &&
                        reinterpret_cast<std::uintptr_t>(a.data) % sizeof(float) == 0;
  if (method == Bf16Method::Widen || transposed || !in_words)
    return pack_strips(a, transposed, method, scratch);
  return {static_cast<const float*>(a.data), a.cols / 2, a.stride / 2};
}

}  // namespace trimtab::cpu::TRIMTAB_ISA
