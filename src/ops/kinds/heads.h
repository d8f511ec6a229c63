#pragma once

// What some kinds of attention do to their heads, before it and after.

#include "ops/definition.h"

namespace trimtab {

struct AddHeadsAttrs {
  /// Channel j of head h is column h head_step + first + j step. With a head_step of 0, all heads
  /// have the same.
  struct Side {
    int64_t head_step;
    int64_t first = 0;
    int64_t step = 1;
  };

  int64_t heads;
  int64_t channels;
  Side in;
  Side out;
};

namespace ops {

/// Adds some channels of each head to others of `out`. With the sides swapped it is its backward.
struct AddHeads : Definition {
  static constexpr std::string_view kName = "add_heads";
  using Attrs = AddHeadsAttrs;
  template <class T>
  struct Operands {
    T in = operand<T>("in", Read);
    T out = operand<T>("out", Update);
  };
  template <class T>
  using Parts = Blocks<T>;

  static void check(const auto& op) {
    const AddHeadsAttrs& attrs = op.attrs;
    const auto last = [&](const AddHeadsAttrs::Side& side) {
      return (attrs.heads - 1) * side.head_step + side.first + (attrs.channels - 1) * side.step;
    };
    expect_real("in", op.in);
    expect("out", op.out, op.in.dtype, op.in.rows, op.out.cols);
    require(last(attrs.in) < op.in.cols && last(attrs.out) < op.out.cols,
            "the channels must lie within the columns",
            {{"in's last", last(attrs.in)}, {"out's last", last(attrs.out)}});
  }
  static Parts<int64_t> scratch(const auto& op, const Target& target) {
    return row_blocks(2, op.in.columns(0, op.attrs.heads * op.attrs.channels), target);
  }
};

/// Turns attention's results into those with one more key for each head, whose score is the head's
/// sink and whose value is 0. Attention's backward takes them as they then are.
struct Sinks : Definition {
  static constexpr std::string_view kName = "sinks";
  template <class T>
  struct Operands {
    T sinks = operand<T>("sinks", Read);
    T out = operand<T>("out", Update);
    T logsumexp = operand<T>("logsumexp", Update);
  };
  template <class T>
  using Parts = Blocks<T>;

  static void check(const auto& op) {
    const int64_t heads = op.sinks.cols;
    expect("sinks", op.sinks, DType::F32, kOneRow, heads);
    expect_real("out", op.out, op.out.rows, round_up(op.out.cols, heads));
    expect("logsumexp", op.logsumexp, DType::F32, op.out.rows, heads);
  }
  static Parts<int64_t> scratch(const auto& op, const Target& target) {
    return row_blocks(2, op.out, target);
  }
};

struct SinksGradient : Sinks {
  static constexpr std::string_view kName = "sinks_gradient";
  template <class T>
  struct Operands {
    T sinks = operand<T>("sinks", Read);
    T out = operand<T>("out", Read);
    T logsumexp = operand<T>("logsumexp", Read);
    T dout = operand<T>("dout", Read);
    T dsinks = operand<T>("dsinks", Update);
  };

  static void check(const auto& op) {
    Sinks::check(op);
    expect_like("dout", op.dout, op.out);
    expect_like("dsinks", op.dsinks, op.sinks);
  }
};

}  // namespace ops
}  // namespace trimtab
