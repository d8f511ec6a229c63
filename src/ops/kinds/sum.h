#pragma once

#include "ops/definition.h"

namespace trimtab {

struct SumAttrs {
  bool squares = false;
};

namespace ops {

/// total += the sum of the elements, or of their squares
struct Sum : Definition {
  static constexpr std::string_view kName = "sum";
  using Attrs = SumAttrs;
  template <class T>
  struct Operands {
    T in = operand<T>("in", Read);
    T total = operand<T>("total", Update);
  };
  template <class T>
  using Parts = Blocks<T>;

  static void check(const auto& op) {
    expect("in", op.in, DType::F32, op.in.rows, op.in.cols);
    expect_contiguous("in", op.in);
    expect("total", op.total, DType::F64, kOneRow, 1);
  }
  static Parts<int64_t> scratch(const auto& op, const Target& target) {
    return flat_blocks(1, op.in, target);
  }
  static AtenPasses aten_passes(const auto& op) { return {3, op.in}; }
};

}  // namespace ops
}  // namespace trimtab
