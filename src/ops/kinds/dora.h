#pragma once

// DoRA multiplies each output of an adapted layer by a gain: its trained magnitude, over the length
// of its weights in W + scale B A. That length counts as a constant in the backward.

#include "ops/definition.h"

namespace trimtab::ops {

/// The squared length is squares + 2 scale (a row of b) . (a column of products), where products
/// are A (W + scale B A / 2)'. So no matrix of the size of W is needed.
struct DoraGains : Definition {
  static constexpr std::string_view kName = "dora_gains";
  struct Attrs {
    float scale;
  };
  template <class T>
  struct Operands {
    T magnitude = operand<T>("magnitude", Read);
    T squares = operand<T>("squares", Read);
    T b = operand<T>("b", Read);
    T products = operand<T>("products", Read);
    T gains = operand<T>("gains", Write);
    T inverse_lengths = operand<T>("inverse_lengths", Write);
  };
  template <class T>
  using Parts = Blocks<T>;
  /// Less counts as this much, as that of padding does.
  static constexpr float kLeastSquare = 1e-30F;

  static void check(const auto& op) {
    const int64_t outputs = op.magnitude.cols;
    expect("magnitude", op.magnitude, DType::F32, kOneRow, outputs);
    expect_like("squares", op.squares, op.magnitude);
    expect_real("b", op.b, {outputs}, op.b.cols);
    expect("products", op.products, op.b.dtype, {op.b.cols}, outputs);
    expect_like("gains", op.gains, op.magnitude);
    expect_like("inverse_lengths", op.inverse_lengths, op.magnitude);
  }
  static Parts<int64_t> scratch(const auto& op, const Target& target) {
    return is_aten(target) ? Parts<int64_t>{op.b.span(), op.b.span()} : Parts<int64_t>{};
  }
};

/// out = in (gains + shift) + addend, with a gain for each column
struct ScaleColumns : Definition {
  static constexpr std::string_view kName = "scale_columns";
  struct Attrs {
    float shift = 0;
  };
  template <class T>
  struct Operands {
    T in = operand<T>("in", Read);
    T gains = operand<T>("gains", Read);
    T addend = operand<T>("addend", Addend, kOptional);
    T out = operand<T>("out", Write);
  };
  template <class T>
  using Parts = Blocks<T>;

  static void check(const auto& op) {
    expect_real("in", op.in);
    expect("gains", op.gains, DType::F32, kOneRow, op.in.cols);
    expect_like("addend", op.addend, op.in);
    expect_like("out", op.out, op.in);
  }
  static Parts<int64_t> scratch(const auto& op, const Target& target) {
    return row_blocks(2, op.in, target);
  }
  static AtenPasses aten_passes(const auto& op) { return {6, op.in}; }
};

/// dmagnitude += inverse_lengths times the sum over the tokens of z dy
struct MagnitudeGradient : Definition {
  static constexpr std::string_view kName = "magnitude_gradient";
  template <class T>
  struct Operands {
    T z = operand<T>("z", Read);
    T dy = operand<T>("dy", Read);
    T inverse_lengths = operand<T>("inverse_lengths", Read);
    T dmagnitude = operand<T>("dmagnitude", Update);
  };
  template <class T>
  using Parts = Blocks<T>;

  static void check(const auto& op) {
    expect_real("z", op.z);
    expect_real("dy", op.dy, op.z.rows, op.z.cols);
    expect("inverse_lengths", op.inverse_lengths, DType::F32, kOneRow, op.z.cols);
    expect_like("dmagnitude", op.dmagnitude, op.inverse_lengths);
  }
  static Parts<int64_t> scratch(const auto& op, const Target& target) {
    return row_blocks(2, op.z, target);
  }
  static AtenPasses aten_passes(const auto& op) { return {8, op.z}; }
};

}  // namespace trimtab::ops
