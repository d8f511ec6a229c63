#pragma once

#include "ops/definition.h"

namespace trimtab::ops {

/// total += the sum of the rows of in
struct ColumnSum : Definition {
  static constexpr std::string_view kName = "column_sum";
  template <class T>
  struct Operands {
    T in = operand<T>("in", Read);
    T total = operand<T>("total", Update);
  };
  template <class T>
  using Parts = Blocks<T>;

  static void check(const auto& op) {
    expect_real("in", op.in);
    expect("total", op.total, DType::F32, kOneRow, op.in.cols);
  }
  static Parts<int64_t> scratch(const auto& op, const Target& target) {
    return row_blocks(1, op.in, target);
  }
  static AtenPasses aten_passes(const auto& op) { return {3, op.in}; }
};

}  // namespace trimtab::ops
