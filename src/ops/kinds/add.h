#pragma once

#include "ops/definition.h"

namespace trimtab::ops {

/// total += in
struct Add : Definition {
  static constexpr std::string_view kName = "add";
  template <class T>
  struct Operands {
    T in = operand<T>("in", Read);
    T total = operand<T>("total", Update);
  };

  static void check(const auto& op) {
    expect("in", op.in, DType::F32, kOneRow, op.in.cols);
    expect_like("total", op.total, op.in);
  }
};

/// total += in, for matrices whose total is in fp32
struct Accumulate : Definition {
  static constexpr std::string_view kName = "accumulate";
  template <class T>
  struct Operands {
    T in = operand<T>("in", Read);
    T total = operand<T>("total", Update);
  };
  template <class T>
  using Parts = Blocks<T>;

  static void check(const auto& op) {
    expect_real("in", op.in);
    expect("total", op.total, DType::F32, op.in.rows, op.in.cols);
  }
  static Parts<int64_t> scratch(const auto& op, const Target& target) {
    return row_blocks(1, op.in, target);
  }
};

}  // namespace trimtab::ops
