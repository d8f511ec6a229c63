#pragma once

#include "ops/definition.h"

namespace trimtab {

struct DropoutAttrs {
  float probability = 0;
  std::uint32_t first_channel = 0;  ///< Each module has its own range, and so its own masks.
};

struct NoiseAttrs {
  float alpha = 0;
  std::uint32_t first_channel = 1U << 30U;  ///< Between the adapters' dropouts and the model's.
};

namespace ops {

/// Draws a random word for each channel of each token; see core/random.h.
struct Random : Definition {
  using Attrs = DropoutAttrs;
  template <class T>
  using Parts = Blocks<T>;

  static int64_t library_bytes(const auto& op, const Target& target) {
    return is_aten(target) ? 4 * op.out.cols : 0;
  }
  static void take_cut(auto& /*operands*/, Attrs& attrs, Cut cut) {
    attrs.first_channel += static_cast<std::uint32_t>(cut.first);
  }
};

/// out = mask in / (1 - probability) + addend
struct Dropout : Random {
  static constexpr std::string_view kName = "dropout";
  template <class T>
  struct Operands {
    T in = operand<T>("in", Read);
    T keys = operand<T>("keys", Read);
    T addend = operand<T>("addend", Addend, kOptional);
    T out = operand<T>("out", Write);
  };

  static void check(const auto& op) {
    expect_probability(op.attrs.probability);
    expect_real("in", op.in);
    expect("keys", op.keys, DType::I32, op.in.rows, 2);
    expect_like("addend", op.addend, op.in);
    expect_like("out", op.out, op.in);
  }
  static Parts<int64_t> scratch(const auto& op, const Target& target) {
    return row_blocks(2, op.in, target);
  }
  static AtenPasses aten_passes(const auto& op) { return {24, op.in}; }
};

/// out[i][j] = the random word of token i for channel j. Two make the key of a head.
struct SplitKeys : Random {
  static constexpr std::string_view kName = "split_keys";
  template <class T>
  struct Operands {
    T keys = operand<T>("keys", Read);
    T out = operand<T>("out", Write);
  };

  static void check(const auto& op) {
    expect("keys", op.keys, DType::I32, op.out.rows, 2);
    expect("out", op.out, DType::I32, op.out.rows, op.out.cols);
  }
  static Parts<int64_t> scratch(const auto& op, const Target& target) {
    return row_blocks(1, op.out, target);
  }
};

/// NEFTune: adds what is uniform within alpha / sqrt(the length of the token's row times out.cols).
struct AddNoise : Definition {
  static constexpr std::string_view kName = "add_noise";
  using Attrs = NoiseAttrs;
  template <class T>
  struct Operands {
    T out = operand<T>("out", Update);
    T keys = operand<T>("keys", Read);
    T lengths = operand<T>("lengths", Read);
  };
  template <class T>
  using Parts = Blocks<T>;

  static void check(const auto& op) {
    expect_real("out", op.out);
    expect("keys", op.keys, DType::I32, op.out.rows, 2);
    expect("lengths", op.lengths, DType::I32, op.out.rows, 1);
  }
  static Parts<int64_t> scratch(const auto& op, const Target& target) {
    return row_blocks(2, op.out, target);
  }
  static int64_t library_bytes(const auto& op, const Target& target) {
    return Random::library_bytes(op, target);
  }
};

}  // namespace ops
}  // namespace trimtab
