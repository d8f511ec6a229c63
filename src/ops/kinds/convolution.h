#pragma once

#include "ops/definition.h"

namespace trimtab {

struct ConvolutionAttrs {
  /// Each token takes from the later ones instead, which makes it the backward.
  bool transposed = false;
};

namespace ops {

template <class T>
struct ConvolutionParts {
  Blocks<T> blocks = {};
  T taps = part<T>("taps");  ///< The cpu set's copy of the filters, tap by tap.
};

/// A causal convolution of each channel by itself, along the tokens of each packed row. The weight
/// holds one channel's filter after another, and a filter's last tap is for the token itself.
struct Convolution : Definition {
  static constexpr std::string_view kName = "convolution";
  using Attrs = ConvolutionAttrs;
  template <class T>
  struct Operands {
    T in = operand<T>("in", Read);
    T positions = operand<T>("positions", Read);
    T weight = operand<T>("weight", Read);
    T bias = operand<T>("bias", Read, kOptional);
    T out = operand<T>("out", Write);
  };
  template <class T>
  using Parts = ConvolutionParts<T>;

  static void expect_filters(const auto& op, std::string_view name, const View& filters) {
    expect_real("in", op.in);
    expect("positions", op.positions, DType::I32, op.in.rows, 1);
    expect(name, filters, DType::F32, kOneRow, round_up(filters.cols, op.in.cols));
  }
  static void check(const auto& op) {
    expect_filters(op, "weight", op.weight);
    expect("bias", op.bias, DType::F32, kOneRow, op.in.cols);
    expect_like("out", op.out, op.in);
  }
  static Parts<int64_t> scratch(const auto& op, const Target& target) {
    return {row_blocks(2, op.in, target), is_aten(target) ? 0 : op.weight.cols};
  }
  static AtenPasses aten_passes(const auto& op) {
    return {static_cast<int>(2 + 3 * op.weight.cols / op.in.cols), op.in};
  }
};

/// Adds to the gradient of the filters. That of the bias is a column_sum of dout.
struct ConvolutionGradient : Definition {
  static constexpr std::string_view kName = "convolution_gradient";
  template <class T>
  struct Operands {
    T in = operand<T>("in", Read);
    T positions = operand<T>("positions", Read);
    T dout = operand<T>("dout", Read);
    T dweight = operand<T>("dweight", Update);
  };
  template <class T>
  using Parts = ConvolutionParts<T>;

  static void check(const auto& op) {
    Convolution::expect_filters(op, "dweight", op.dweight);
    expect_like("dout", op.dout, op.in);
  }
  static Parts<int64_t> scratch(const auto& op, const Target& target) {
    return {row_blocks(2, op.in, target), is_aten(target) ? 0 : op.dweight.cols};
  }
  static AtenPasses aten_passes(const auto& op) {
    return {static_cast<int>(6 * op.dweight.cols / op.in.cols), op.in};
  }
};

}  // namespace ops
}  // namespace trimtab
