#pragma once

#include "ops/definition.h"

namespace trimtab::ops {

/// out = silu(gate) up, for gate_up = [gate, up]
struct SwiGlu : Definition {
  static constexpr std::string_view kName = "swiglu";
  template <class T>
  struct Operands {
    T gate_up = operand<T>("gate_up", Read);
    T out = operand<T>("out", Write);
  };
  template <class T>
  using Parts = Blocks<T>;

  static void check(const auto& op) {
    expect_real("out", op.out);
    expect("gate_up", op.gate_up, op.out.dtype, op.out.rows, 2 * op.out.cols);
  }
  static Parts<int64_t> scratch(const auto& op, const Target& target) {
    return row_blocks(2, op.out, target);
  }
  static AtenPasses aten_passes(const auto& op) { return {7, op.out}; }
};

/// Replaces gate_up by its gradient.
struct SwiGluBackward : Definition {
  static constexpr std::string_view kName = "swiglu_backward";
  template <class T>
  struct Operands {
    T gate_up = operand<T>("gate_up", Update);
    T dout = operand<T>("dout", Read);
  };
  template <class T>
  using Parts = Blocks<T>;

  static void check(const auto& op) {
    expect_real("dout", op.dout);
    expect("gate_up", op.gate_up, op.dout.dtype, op.dout.rows, 2 * op.dout.cols);
  }
  static Parts<int64_t> scratch(const auto& op, const Target& target) {
    return row_blocks(4, op.dout, target);
  }
  static AtenPasses aten_passes(const auto& op) { return {12, op.dout}; }
};

}  // namespace trimtab::ops
