#pragma once

#include "ops/kinds/dropout.h"
#include "ops/kinds/matmul.h"

namespace trimtab::ops {

/// The cuda set sums an adapter's gradient in at most this many runs of tokens.
inline constexpr int64_t kLoraRuns = 8;

/// out = dropout(x) a', the first half of an adapter. The tuned sets never store dropout(x).
struct LoraDown : Random {
  static constexpr std::string_view kName = "lora_down";
  template <class T>
  struct Operands {
    T x = operand<T>("x", Read);
    T keys = operand<T>("keys", Read);
    T a = operand<T>("a", Read);
    T out = operand<T>("out", Write);
  };
  template <class T>
  struct Parts {
    Blocks<T> blocks = {};
    GemmTiles<T> tiles = {};
    T dropped = part<T>("dropped");
  };

  static void expect_adapter(const auto& op, std::string_view name, const View& reduced) {
    expect_probability(op.attrs.probability);
    expect_real("x", op.x);
    expect("keys", op.keys, DType::I32, op.x.rows, 2);
    expect_real("a", op.a, {op.a.rows.capacity}, op.x.cols);
    expect(name, reduced, op.x.dtype, op.x.rows, op.a.rows.capacity);
  }
  static void check(const auto& op) { expect_adapter(op, "out", op.out); }

  /// The cpu set drops so many `rows` at a time, and the aten set all.
  static Parts<int64_t> room_to_drop(const View& x, int64_t rows, const Target& target) {
    return {.blocks = row_blocks(2, x, target),
            .dropped = is_aten(target) ? ceil_div(x.rows.capacity * x.cols * size_of(x.dtype), 4)
                                       : staging_floats(rows, x.cols, target)};
  }
  static Parts<int64_t> scratch(const auto& op, const Target& target) {
    const int64_t tokens = op.x.rows.capacity;
    Parts<int64_t> parts = room_to_drop(op.x, std::min(tokens, cpu_tile::kRows), target);
    make_room(parts.tiles, {tokens, op.out.cols, op.x.cols, op.x.dtype, op.a.dtype, op.x.dtype},
              target);
    return parts;
  }
  static int64_t library_bytes(const auto& op, const Target& target) {
    return is_aten(target) ? 4 * op.x.cols : 0;
  }

  static double flops(const auto& op, const Batch& batch) {
    return 2 * batch.rows_of(op.x) * static_cast<double>(op.x.cols * op.a.rows.capacity);
  }
  static AtenPasses aten_passes(const auto& op) { return {24, op.x}; }
};

/// da += dout' dropout(x), and dx += dropout(dout a). The mask follows from the keys, so it is
/// drawn again.
struct LoraDownBackward : LoraDown {
  static constexpr std::string_view kName = "lora_down_backward";
  template <class T>
  struct Operands {
    T x = operand<T>("x", Read);
    T keys = operand<T>("keys", Read);
    T a = operand<T>("a", Read);
    T dout = operand<T>("dout", Read);
    T da = operand<T>("da", Update);
    T dx = operand<T>("dx", Update, kOptional);
  };

  static void check(const auto& op) {
    expect_adapter(op, "dout", op.dout);
    expect("da", op.da, DType::F32, op.a.rows, op.a.cols);
    expect_like("dx", op.dx, op.x);
  }

  static Parts<int64_t> scratch(const auto& op, const Target& target) {
    const int64_t tokens = op.x.rows.capacity;
    const int64_t rank = op.dout.cols;
    const DType dtype = op.x.dtype;
    Parts<int64_t> parts = room_to_drop(op.x, cpu_tile::kLines, target);
    if (target.device == Device::Cuda)
      parts.dropped = std::max(parts.dropped, kLoraRuns * rank * op.x.cols);
    make_room(parts.tiles,
              {rank, op.x.cols, tokens, dtype, dtype, DType::F32, /*transpose_a=*/true}, target);
    // The cpu set masks its sums in a tile, even where they are fp32.
    if (op.dx) {
      make_room(parts.tiles,
                {tokens, op.x.cols, rank, dtype, op.a.dtype, is_aten(target) ? dtype : DType::BF16},
                target);
    }
    return parts;
  }

  static double flops(const auto& op, const Batch& batch) {
    return (op.dx ? 2 : 1) * LoraDown::flops(op, batch);
  }
  static AtenPasses aten_passes(const auto& op) { return {op.dx ? 48 : 24, op.x}; }
};

}  // namespace trimtab::ops
