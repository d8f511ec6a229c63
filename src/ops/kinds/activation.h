#pragma once

#include "ops/definition.h"

namespace trimtab {

enum class Activation : std::uint8_t { Silu, Gelu, GeluByTanh, Sigmoid, Identity };

struct ActivationAttrs {
  Activation function = Activation::Silu;
};

namespace ops {

/// out = function(in) up. With `up` it is a gated unit, such as SwiGLU.
struct Activate : Definition {
  static constexpr std::string_view kName = "activation";
  using Attrs = ActivationAttrs;
  template <class T>
  struct Operands {
    T in = operand<T>("in", Read);
    T up = operand<T>("up", Read, kOptional);
    T out = operand<T>("out", Write);
  };
  template <class T>
  using Parts = Blocks<T>;

  static void check(const auto& op) {
    expect_real("in", op.in);
    expect_like("up", op.up, op.in);
    expect_like("out", op.out, op.in);
  }
  static Parts<int64_t> scratch(const auto& op, const Target& target) {
    return row_blocks(2, op.in, target);
  }
  static AtenPasses aten_passes(const auto& op) { return {op.up ? 7 : 5, op.in}; }
};

/// Either gradient may take the place of any operand that is read.
struct ActivateBackward : Definition {
  static constexpr std::string_view kName = "activation_backward";
  using Attrs = ActivationAttrs;
  template <class T>
  struct Operands {
    T in = operand<T>("in", Addend);
    T up = operand<T>("up", Addend, kOptional);
    T dout = operand<T>("dout", Addend);
    T din = operand<T>("din", Write);
    T dup = operand<T>("dup", Write, kOptional);
  };
  template <class T>
  using Parts = Blocks<T>;

  static void check(const auto& op) {
    expect_real("in", op.in);
    require(op.up || !op.dup, "dup comes only with up", {{"dup.cols", op.dup.cols}});
    expect_like("up", op.up, op.in);
    expect_like("dout", op.dout, op.in);
    expect_like("din", op.din, op.in);
    expect_like("dup", op.dup, op.in);
  }
  static Parts<int64_t> scratch(const auto& op, const Target& target) {
    return row_blocks(3, op.in, target);
  }
  static AtenPasses aten_passes(const auto& op) { return {op.up ? 15 : 11, op.in}; }
};

}  // namespace ops
}  // namespace trimtab
