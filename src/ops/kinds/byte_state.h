#pragma once

// An optimizer's state in 8 bits. A block is 256 byte codes, and then its largest magnitude as a
// float. The levels lie closer together near zero, so that a block can span many powers of ten.

#include "ops/definition.h"

namespace trimtab {

/// With Signed, a code c stands for ((c - 127) / 127)^2 of the largest, with that sign. With
/// Positive it stands for (c / 255)^4, and only zero gets the code 0: an update divides by it.
enum class ByteCode : std::uint8_t { Signed, Positive };

namespace ops {

struct ByteState : Definition {
  static constexpr int64_t kBlock = 256;
  static constexpr int64_t kWords = kBlock / 4 + 1;
  using Attrs = ByteCode;
  template <class T>
  using Parts = Blocks<T>;

  static constexpr int64_t words_for(int64_t elements) { return elements / kBlock * kWords; }

  static void check(const auto& op) {
    expect("values", op.values, DType::F32, kOneRow, round_up(op.values.cols, kBlock));
    expect("words", op.words, DType::I32, kOneRow, words_for(op.values.cols));
  }
  static Parts<int64_t> scratch(const auto& op, const Target& target) {
    return flat_blocks(2, op.values, target);
  }
  static int64_t library_bytes(const auto& /*op*/, const Target& target) {
    const int64_t blocks = block_elements(target.device) / kBlock;
    return is_aten(target) ? 2 * tensor_bytes(4 * blocks, target.device) : 0;
  }
  static AtenPasses aten_passes(const auto& op) { return {10, op.values}; }
};

/// What DecodeState gave gets the same words again.
struct EncodeState : ByteState {
  static constexpr std::string_view kName = "encode_state";
  template <class T>
  struct Operands {
    T values = operand<T>("values", Read);
    T words = operand<T>("words", Write);
  };
};

struct DecodeState : ByteState {
  static constexpr std::string_view kName = "decode_state";
  template <class T>
  struct Operands {
    T words = operand<T>("words", Read);
    T values = operand<T>("values", Write);
  };
};

}  // namespace ops
}  // namespace trimtab
