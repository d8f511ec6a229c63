#pragma once

#include "ops/definition.h"

namespace trimtab::ops {

/// A copy, which rounds if `out` is narrower.
struct Convert : Definition {
  static constexpr std::string_view kName = "convert";
  template <class T>
  struct Operands {
    T in = operand<T>("in", Read);
    T out = operand<T>("out", Write);
  };

  static void check(const auto& op) {
    expect_real("in", op.in);
    expect_real("out", op.out, op.in.rows, op.in.cols);
  }
};

}  // namespace trimtab::ops
