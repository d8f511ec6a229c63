#pragma once

// What generation does to its cache. The two steps go token by token. A token's slot names its row
// of the states, which starts anew at position 0. A token whose slot is -1 is padding, and gives
// zeros.

#include "ops/definition.h"

namespace trimtab::ops {

/// table[index[i]] = in[i]
struct StoreRows : Definition {
  static constexpr std::string_view kName = "store_rows";
  template <class T>
  struct Operands {
    T table = operand<T>("table", Update);
    T index = operand<T>("index", Read);
    T in = operand<T>("in", Read);
  };
  template <class T>
  using Parts = Blocks<T>;

  static void check(const auto& op) {
    expect_real("table", op.table);
    expect("index", op.index, DType::I32, op.in.rows, 1);
    expect("in", op.in, op.table.dtype, op.in.rows, op.table.cols);
  }
  static Parts<int64_t> scratch(const auto& op, const Target& target) {
    return row_blocks(1, op.in, target);
  }
  static void keep_touched(auto& op) { op.table.rows = op.index.rows; }
};

struct Step : Definition {
  template <class T>
  using Parts = Blocks<T>;

  static void expect_step(const auto& op, int64_t width) {
    expect("positions", op.positions, DType::I32, op.out.rows, 1);
    expect_like("slots", op.slots, op.positions);
    expect("states", op.states, DType::F32, {op.states.rows.capacity}, width);
  }
  /// The aten set reads positions and slots on the host.
  static int64_t library_bytes(const auto& op, const Target& target) {
    return is_aten(target) ? 2 * tensor_bytes(4 * op.out.rows.capacity, target.device) : 0;
  }
};

/// As Convolution. A state is the last inputs, each in the place of its position modulo the taps.
struct ConvolutionStep : Step {
  static constexpr std::string_view kName = "convolution_step";
  template <class T>
  struct Operands {
    T in = operand<T>("in", Read);
    T positions = operand<T>("positions", Read);
    T slots = operand<T>("slots", Read);
    T weight = operand<T>("weight", Read);
    T bias = operand<T>("bias", Read, kOptional);
    T states = operand<T>("states", Update);
    T out = operand<T>("out", Write);
  };

  static void check(const auto& op) {
    expect_real("in", op.in);
    expect("weight", op.weight, DType::F32, kOneRow, round_up(op.weight.cols, op.in.cols));
    expect("bias", op.bias, DType::F32, kOneRow, op.in.cols);
    expect_like("out", op.out, op.in);
    expect_step(op, op.weight.cols);
  }
  static Parts<int64_t> scratch(const auto& op, const Target& target) {
    return {is_aten(target) ? op.in.cols : 0};
  }
};

/// As DeltaRule. A state is that of each value head in turn.
struct DeltaStep : Step {
  static constexpr std::string_view kName = "delta_step";
  struct Attrs {
    int64_t key_dim;
  };
  template <class T>
  struct Operands {
    T q = operand<T>("q", Read);
    T k = operand<T>("k", Read);
    T v = operand<T>("v", Read);
    T log_decay = operand<T>("log_decay", Read);
    T beta = operand<T>("beta", Read);
    T positions = operand<T>("positions", Read);
    T slots = operand<T>("slots", Read);
    T states = operand<T>("states", Update);
    T out = operand<T>("out", Write);
  };

  static void check(const auto& op) {
    const int64_t heads = op.beta.cols;
    expect_real("q", op.q, op.out.rows, round_up(op.q.cols, op.attrs.key_dim));
    expect_like("k", op.k, op.q);
    expect("v", op.v, op.q.dtype, op.q.rows, round_up(op.v.cols, heads));
    expect("beta", op.beta, DType::F32, op.q.rows, round_up(heads, op.q.cols / op.attrs.key_dim));
    expect_like("log_decay", op.log_decay, op.beta);
    expect_like("out", op.out, op.v);
    expect_step(op, op.attrs.key_dim * op.v.cols);
  }
  static Parts<int64_t> scratch(const auto& op, const Target& target) {
    if (!is_aten(target)) return {};
    return {op.beta.cols * op.attrs.key_dim, op.v.cols, op.v.cols};
  }
};

}  // namespace trimtab::ops
