#pragma once

#include "ops/definition.h"
#include "ops/kinds/residual.h"

namespace trimtab {

struct NormAttrs {
  float epsilon;
};

namespace ops {

/// The weight and the reciprocal deviations of a norm over each `width` columns of x.
void expect_normed(const auto& op, int64_t width) {
  expect_real("x", op.x);
  expect("weight", op.weight, DType::F32, kOneRow, width);
  require(width > 0 && op.x.cols % width == 0, "x must hold whole heads",
          {{"x.cols", op.x.cols}, {"weight.cols", width}});
  expect("rstd", op.rstd, DType::F32, op.x.rows, op.x.cols / width);
}

/// ATen's tensor with a number for each head of a block.
int64_t bytes_per_head(const auto& op, const Target& target) {
  if (!is_aten(target)) return 0;
  return tensor_bytes(4 * block_rows(op.x, target.device) * op.rstd.cols, target.device);
}

/// rstd = 1 / sqrt(mean(x^2) + epsilon); y = x rstd weight
struct RmsNorm : Definition {
  static constexpr std::string_view kName = "rms_norm";
  using Attrs = NormAttrs;
  template <class T>
  struct Operands {
    T x = operand<T>("x", Read);
    T weight = operand<T>("weight", Read);
    T y = operand<T>("y", Write);
    T rstd = operand<T>("rstd", Write);
  };
  template <class T>
  using Parts = Blocks<T>;

  static void check(const auto& op) {
    expect_normed(op, op.x.cols);
    expect_like("y", op.y, op.x);
  }
  static Parts<int64_t> scratch(const auto& op, const Target& target) {
    return row_blocks(1, op.x, target);
  }
  static AtenPasses aten_passes(const auto& op) { return {7, op.x}; }
};

/// The addend, the residual's gradient, is added to dx.
struct RmsNormBackward : Definition {
  static constexpr std::string_view kName = "rms_norm_backward";
  template <class T>
  struct Operands {
    T dy = operand<T>("dy", Read);
    T x = operand<T>("x", Read);
    T weight = operand<T>("weight", Read);
    T rstd = operand<T>("rstd", Read);
    T addend = operand<T>("addend", Read, kOptional);
    T dx = operand<T>("dx", Write);
    T dweight = operand<T>("dweight", Update, kOptional);
  };
  template <class T>
  struct Parts {
    Blocks<T> blocks = {};
    T means =
        part<T>("means");  ///< Of each token, which LayerNorm keeps for the weight's gradient.
  };

  static void expect_gradients(const auto& op) {
    expect_like("dy", op.dy, op.x);
    expect_like("addend", op.addend, op.x);
    expect_like("dx", op.dx, op.x);
    expect_like("dweight", op.dweight, op.weight);
  }
  static void check(const auto& op) {
    expect_normed(op, op.x.cols);
    expect_gradients(op);
  }
  static Parts<int64_t> scratch(const auto& op, const Target& target) {
    return {.blocks = row_blocks(2, op.x, target)};
  }
  static AtenPasses aten_passes(const auto& op) { return {13, op.x}; }
};

/// A residual and then an rms_norm of x, in one pass.
struct ResidualNorm : RmsNorm {
  static constexpr std::string_view kName = "residual_norm";
  template <class T>
  struct Operands {
    T x = operand<T>("x", Update);
    T bias = operand<T>("bias", Read, kOptional);
    T addend = operand<T>("addend", Read, kOptional);
    T weight = operand<T>("weight", Read);
    T y = operand<T>("y", Write);
    T rstd = operand<T>("rstd", Write);
  };

  static void check(const auto& op) {
    Residual::check(op);
    RmsNorm::check(op);
  }
  static Parts<int64_t> scratch(const auto& op, const Target& target) {
    return row_blocks(2, op.x, target);
  }
  static AtenPasses aten_passes(const auto& op) { return {11, op.x}; }
};

/// An rms_norm of each head of a token by itself. The weight is as wide as a head.
struct HeadNorm : RmsNorm {
  static constexpr std::string_view kName = "head_norm";

  static void check(const auto& op) {
    expect_normed(op, op.weight.cols);
    expect_like("y", op.y, op.x);
  }
  static int64_t library_bytes(const auto& op, const Target& target) {
    return bytes_per_head(op, target);
  }
};

struct HeadNormBackward : RmsNormBackward {
  static constexpr std::string_view kName = "head_norm_backward";

  static void check(const auto& op) {
    expect_normed(op, op.weight.cols);
    expect_gradients(op);
  }
  static int64_t library_bytes(const auto& op, const Target& target) {
    return bytes_per_head(op, target);
  }
};

/// An rms_norm of x - mean(x), plus the bias.
struct LayerNorm : RmsNorm {
  static constexpr std::string_view kName = "layer_norm";
  template <class T>
  struct Operands {
    T x = operand<T>("x", Read);
    T weight = operand<T>("weight", Read);
    T y = operand<T>("y", Write);
    T rstd = operand<T>("rstd", Write);
    T bias = operand<T>("bias", Read);
  };

  static void check(const auto& op) {
    RmsNorm::check(op);
    expect_like("bias", op.bias, op.weight);
  }
  static AtenPasses aten_passes(const auto& op) { return {11, op.x}; }
};

/// The bias's gradient is a column_sum of dy.
struct LayerNormBackward : RmsNormBackward {
  static constexpr std::string_view kName = "layer_norm_backward";

  static Parts<int64_t> scratch(const auto& op, const Target& target) {
    return {.blocks = row_blocks(2, op.x, target), .means = op.dweight ? op.x.rows.capacity : 0};
  }
  static AtenPasses aten_passes(const auto& op) { return {18, op.x}; }
};

}  // namespace ops
}  // namespace trimtab
