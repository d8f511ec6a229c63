#pragma once

#include "ops/definition.h"

namespace trimtab::ops {

struct Copy : Definition {
  static constexpr std::string_view kName = "copy";
  static constexpr Runner kRunner = Runner::Arenas;
  template <class T>
  struct Operands {
    T in = operand<T>("in", Read);
    T out = operand<T>("out", Write);
  };

  static void check(const auto& op) {
    expect_like("out", op.out, op.in);
    expect_contiguous("in", op.in);
    expect_contiguous("out", op.out);
  }
};

}  // namespace trimtab::ops
