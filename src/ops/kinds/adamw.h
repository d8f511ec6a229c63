#pragma once

#include "ops/definition.h"

namespace trimtab::ops {

/// One update from the clipped gradient. The copy gets the new weights in its own dtype.
struct AdamW : Definition {
  static constexpr std::string_view kName = "adamw";
  using Attrs = AdamSettings;
  template <class T>
  struct Operands {
    T weight = operand<T>("weight", Update);
    T gradient = operand<T>("gradient", Read);
    T mean = operand<T>("mean", Update);
    T variance = operand<T>("variance", Update);
    T copy = operand<T>("copy", Write, kOptional);
  };
  template <class T>
  using Parts = Blocks<T>;

  static void check(const auto& op) {
    expect("weight", op.weight, DType::F32, kOneRow, op.weight.cols);
    expect_like("gradient", op.gradient, op.weight);
    expect_like("mean", op.mean, op.weight);
    expect_like("variance", op.variance, op.weight);
    expect_real("copy", op.copy, kOneRow, op.weight.cols);
  }
  static Parts<int64_t> scratch(const auto& op, const Target& target) {
    return flat_blocks(2, op.weight, target);
  }
  static AtenPasses aten_passes(const auto& op) { return {11, op.weight}; }
};

}  // namespace trimtab::ops
