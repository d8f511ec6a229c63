#pragma once

#include "ops/definition.h"

namespace trimtab {

struct GeluAttrs {
  bool by_tanh = false;
};

namespace ops {

struct Gelu : Definition {
  static constexpr std::string_view kName = "gelu";
  using Attrs = GeluAttrs;
  template <class T>
  struct Operands {
    T in = operand<T>("in", Read);
    T out = operand<T>("out", Write);
  };
  template <class T>
  using Parts = Blocks<T>;

  static void check(const auto& op) {
    expect_real("in", op.in);
    expect_like("out", op.out, op.in);
  }
  static Parts<int64_t> scratch(const auto& op, const Target& target) {
    return row_blocks(2, op.in, target);
  }
  static AtenPasses aten_passes(const auto& op) { return {9, op.in}; }
};

/// Replaces in by its gradient.
struct GeluBackward : Definition {
  static constexpr std::string_view kName = "gelu_backward";
  using Attrs = GeluAttrs;
  template <class T>
  struct Operands {
    T in = operand<T>("in", Update);
    T dout = operand<T>("dout", Read);
  };
  template <class T>
  using Parts = Blocks<T>;

  static void check(const auto& op) {
    expect_real("in", op.in);
    expect_like("dout", op.dout, op.in);
  }
  static Parts<int64_t> scratch(const auto& op, const Target& target) {
    return row_blocks(3, op.in, target);
  }
  static AtenPasses aten_passes(const auto& op) { return {18, op.in}; }
};

}  // namespace ops
}  // namespace trimtab
