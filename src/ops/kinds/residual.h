#pragma once

#include "ops/definition.h"

namespace trimtab::ops {

/// x += bias + addend
struct Residual : Definition {
  static constexpr std::string_view kName = "residual";
  template <class T>
  struct Operands {
    T x = operand<T>("x", Update);
    T bias = operand<T>("bias", Read, kOptional);
    T addend = operand<T>("addend", Read, kOptional);
  };
  template <class T>
  using Parts = Blocks<T>;

  static void check(const auto& op) {
    expect_real("x", op.x);
    expect("bias", op.bias, DType::F32, kOneRow, op.x.cols);
    expect_like("addend", op.addend, op.x);
  }
  static Parts<int64_t> scratch(const auto& op, const Target& target) {
    return row_blocks(2, op.x, target);
  }
  static AtenPasses aten_passes(const auto& op) { return {4, op.x}; }
};

}  // namespace trimtab::ops
