#pragma once

#include "ops/definition.h"

namespace trimtab {

struct ScaleAttrs {
  float scale = 1;
  float shift = 0;
};

namespace ops {

/// out = in scale factor + shift + addend. The factor is one number in memory, or one for each row.
struct Scale : Definition {
  static constexpr std::string_view kName = "scale";
  using Attrs = ScaleAttrs;
  template <class T>
  struct Operands {
    T in = operand<T>("in", Addend);
    T factor = operand<T>("factor", Read, kOptional);
    T addend = operand<T>("addend", Addend, kOptional);
    T out = operand<T>("out", Write);
  };
  template <class T>
  using Parts = Blocks<T>;

  static void check(const auto& op) {
    expect_real("in", op.in);
    expect("factor", op.factor, DType::F32, op.factor.rows.fixed() ? kOneRow : op.in.rows, 1);
    expect_like("addend", op.addend, op.in);
    expect_like("out", op.out, op.in);
  }
  static Parts<int64_t> scratch(const auto& op, const Target& target) {
    return row_blocks(op.addend ? 2 : 1, op.in, target);
  }
  static AtenPasses aten_passes(const auto& op) { return {op.addend ? 5 : 3, op.in}; }
};

}  // namespace ops
}  // namespace trimtab
