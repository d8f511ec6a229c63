#pragma once

#include "ops/kinds/dequantize.h"
#include "ops/kinds/matmul.h"

namespace trimtab {

struct PackedMatmulAttrs {
  PackedLayout layout;
  bool transpose_b = false;
  bool thin = false;  ///< As in Matmul.
};

namespace ops {

/// A matmul whose b is packed, and counts as rounded to a's dtype. Only the cpu set has it: a GPU's
/// library needs b whole.
struct PackedMatmul : Definition {
  static constexpr std::string_view kName = "packed_matmul";
  using Attrs = PackedMatmulAttrs;
  template <class T>
  struct Operands {
    T a = operand<T>("a", Read);
    T packed = operand<T>("packed", Read);
    T bias = operand<T>("bias", Read, kOptional);
    T addend = operand<T>("addend", Addend, kOptional);
    T out = operand<T>("out", Write);
  };
  template <class T>
  struct Parts {
    GemmTiles<T> tiles = {};
    T decoded = part<T>("decoded");
  };

  static void check(const auto& op) {
    const PackedLayout& layout = op.attrs.layout;
    expect_packed(op.packed, layout);
    expect_real("a", op.a);
    expect("out", op.out, op.a.dtype, op.a.rows, op.out.cols);
    require(op.a.cols * op.out.cols == layout.elements, "b must have the packed elements",
            {{"a.cols", op.a.cols}, {"out.cols", op.out.cols}, {"elements", layout.elements}});
    expect("bias", op.bias, DType::F32, kOneRow, op.out.cols);
    expect_like("addend", op.addend, op.out);
  }

  static Parts<int64_t> scratch(const auto& op, const Target& target) {
    const DType dtype = op.a.dtype;
    Parts<int64_t> parts{
        .decoded = staging_floats(cpu_tile::kLines, std::max(op.a.cols, op.out.cols), target)};
    make_room(parts.tiles, {op.a.rows.capacity, op.out.cols, op.a.cols, dtype, dtype, dtype},
              target);
    return parts;
  }

  static double flops(const auto& op, const Batch& batch) { return Matmul::flops(op, batch); }
};

}  // namespace ops
}  // namespace trimtab
