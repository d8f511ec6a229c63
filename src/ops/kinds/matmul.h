#pragma once

#include "ops/cpu_tiles.h"
#include "ops/definition.h"

namespace trimtab {

struct MatmulAttrs {
  bool transpose_a = false;
  bool transpose_b = false;
  float alpha = 1;
  /// A few rows of a may take a quicker way, whose sums run in another order.
  bool thin = false;
};

namespace ops {

/// The tiles that matmuls need for their narrow or packed operands.
template <class T>
struct GemmTiles {
  T a = part<T>("a_tile");
  T b = part<T>("b_tile");
  T out = part<T>("out_tile");
};

/// The sizes of one product: m by k, times k by n.
struct Product {
  int64_t m;
  int64_t n;
  int64_t k;
  DType a;
  DType b;
  DType out;
  bool transpose_a = false;
};

/// Makes the tiles large enough for this product too.
inline void make_room(GemmTiles<int64_t>& tiles, const Product& product, const Target& target) {
  using std::min;
  const auto [m, n, k, a, b, out, transpose_a] = product;
  const auto grow = [](int64_t& floats, int64_t needed) { floats = std::max(floats, needed); };
  if (target.device == Device::Cpu && target.kernels == Kernels::Cpu) {
    using namespace cpu_tile;
    const int64_t width = min(round_up(n, kWidestPanel), kWidth);
    const int64_t depth = min(k, kDepth);
    if (transpose_a || a != DType::F32)
      grow(tiles.a, shares(target.threads, min(m, kRows) * padded_stride(depth)));
    grow(tiles.b, shares(target.threads, min(depth * width, kBlock)));
    if (out != DType::F32)
      grow(tiles.out, shares(target.threads, min(m, k <= kDepth ? kRows : kHeight) * width));
  } else if (target.device == Device::Cpu || !gpu_multiplies(a, b, out)) {
    using namespace tile;
    if (a != DType::F32) grow(tiles.a, min(m, kGemmM) * min(k, kGemmK));
    if (b != DType::F32) grow(tiles.b, min(k, kGemmK) * min(n, kGemmN));
    if (out != DType::F32) grow(tiles.out, min(m, kGemmM) * min(n, kGemmN));
  }
}

/// Floats for each thread's copy of a block of an operand, which the cpu set makes on the way.
inline int64_t staging_floats(int64_t rows, int64_t cols, const Target& target) {
  return shares(target.threads, rows * std::min(cols, cpu_tile::kDepth));
}

/// out = alpha a b + bias + addend, with a or b transposed on request
struct Matmul : Definition {
  static constexpr std::string_view kName = "matmul";
  using Attrs = MatmulAttrs;
  template <class T>
  struct Operands {
    T a = operand<T>("a", Read);
    T b = operand<T>("b", Read);
    T bias = operand<T>("bias", Read, kOptional);
    T addend = operand<T>("addend", Addend, kOptional);
    T out = operand<T>("out", Write);
  };
  template <class T>
  struct Parts {
    GemmTiles<T> tiles = {};
    T bias = part<T>("bias");  ///< On a GPU, in the dtype of `out`.
  };

  static void check(const auto& op) {
    const Extent m = op.attrs.transpose_a ? Extent{op.a.cols} : op.a.rows;
    const Extent k = op.attrs.transpose_a ? op.a.rows : Extent{op.a.cols};
    expect_real("a", op.a);
    expect_real("out", op.out, m, op.out.cols);
    if (op.attrs.transpose_b) {
      require(k.fixed(), "a transposed b needs a fixed inner size",
              {{"a.rows.capacity", k.capacity}});
      expect_real("b", op.b, {op.out.cols}, k.capacity);
    } else {
      expect_real("b", op.b, k, op.out.cols);
    }
    expect("bias", op.bias, DType::F32, kOneRow, op.out.cols);
    expect_like("addend", op.addend, op.out);
  }

  static Parts<int64_t> scratch(const auto& op, const Target& target) {
    const int64_t k = op.attrs.transpose_a ? op.a.rows.capacity : op.a.cols;
    Parts<int64_t> parts{.bias = target.device == Device::Cuda ? op.bias.cols : 0};
    make_room(parts.tiles,
              {op.out.rows.capacity, op.out.cols, k, op.a.dtype, op.b.dtype, op.out.dtype,
               op.attrs.transpose_a},
              target);
    return parts;
  }

  static double flops(const auto& op, const Batch& batch) {
    return 2 * batch.rows_of(op.a) * static_cast<double>(op.a.cols * op.out.cols);
  }
};

}  // namespace ops
}  // namespace trimtab
