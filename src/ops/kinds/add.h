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

}  // namespace trimtab::ops
