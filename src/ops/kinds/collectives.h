#pragma once

#include "ops/definition.h"

namespace trimtab {

struct ReduceAttrs {
  Axis axis;
};

namespace ops {

struct Collective : Definition {
  static constexpr Runner kRunner = Runner::Ranks;
};

/// Gloo has no reduce-scatter in place, so a rank receives the terms of its own part in pieces.
template <class T>
struct Received {
  T received = part<T>("received");
};

inline Received<int64_t> received_for(const View& own, const Target& target) {
  if (target.device != Device::Cpu) return {};
  return {std::min(own.rows.capacity * own.cols, tile::kStaging)};
}

/// Along the axis of the part, and in place: the part is the rank's own share of the whole.
struct AllGather : Collective {
  static constexpr std::string_view kName = "all_gather";
  template <class T>
  struct Operands {
    T part = operand<T>("part", Read);
    T whole = operand<T>("whole", Write);
  };

  static void check(const auto& op) {
    require(op.whole.rows == kOneRow && op.whole.parts == 1 && op.part.parts > 1 &&
                op.whole.cols % op.part.parts == 0 &&
                op.part == op.whole.share(op.part.parts, op.part.axis),
            "the part must be the rank's own share of the whole",
            {{"part.offset", op.part.offset},
             {"part.cols", op.part.cols},
             {"part.parts", op.part.parts},
             {"whole.offset", op.whole.offset},
             {"whole.cols", op.whole.cols}});
  }
  static Axis axis(const auto& op) { return op.part.axis; }
};

struct ReduceScatter : Collective {
  static constexpr std::string_view kName = "reduce_scatter";
  template <class T>
  struct Operands {
    T whole = operand<T>("whole", Read);
    T part = operand<T>("part", Write);
  };
  template <class T>
  using Parts = Received<T>;

  static void check(const auto& op) {
    AllGather::check(op);
    expect_real("whole", op.whole);
  }
  static Axis axis(const auto& op) { return op.part.axis; }
  static Parts<int64_t> scratch(const auto& op, const Target& target) {
    return received_for(op.part, target);
  }
};

/// Within a tensor group: the ranks' shares of the tokens, in turn.
struct GatherTokens : Collective {
  static constexpr std::string_view kName = "gather_tokens";
  template <class T>
  struct Operands {
    T share = operand<T>("share", Read);
    T whole = operand<T>("whole", Write);
  };

  static void check(const auto& op) {
    expect_real("whole", op.whole, {op.whole.rows.capacity, Symbol::Tokens}, op.whole.cols);
    expect("share", op.share, op.whole.dtype, {op.share.rows.capacity, Symbol::TokenShare},
           op.whole.cols);
    expect_contiguous("share", op.share);
    expect_contiguous("whole", op.whole);
  }
  static Axis axis(const auto& /*op*/) { return Axis::Tensor; }
};

/// Each rank's share of the sum of their wholes.
struct ScatterTokens : GatherTokens {
  static constexpr std::string_view kName = "scatter_tokens";
  template <class T>
  struct Operands {
    T whole = operand<T>("whole", Read);
    T share = operand<T>("share", Write);
  };
  template <class T>
  using Parts = Received<T>;

  static Parts<int64_t> scratch(const auto& op, const Target& target) {
    return received_for(op.share, target);
  }
};

/// Within a context group: the ranks' tiles, in turn.
struct GatherTiles : GatherTokens {
  static constexpr std::string_view kName = "gather_tiles";

  static void check(const auto& op) {
    expect_real("whole", op.whole, {op.whole.rows.capacity, Symbol::SequenceTokens}, op.whole.cols);
    expect("share", op.share, op.whole.dtype, {op.share.rows.capacity, Symbol::Tokens},
           op.whole.cols);
    expect_contiguous("share", op.share);
    expect_contiguous("whole", op.whole);
  }
  static Axis axis(const auto& /*op*/) { return Axis::Context; }
};

/// Each rank's tile of the sum of their rounds.
struct ScatterTiles : ScatterTokens {
  static constexpr std::string_view kName = "scatter_tiles";

  static void check(const auto& op) { GatherTiles::check(op); }
  static Axis axis(const auto& /*op*/) { return Axis::Context; }
};

struct AllReduce : Collective {
  static constexpr std::string_view kName = "all_reduce";
  using Attrs = ReduceAttrs;
  template <class T>
  struct Operands {
    T sum = operand<T>("sum", Update);
  };

  static void check(const auto& op) {
    if (op.sum.dtype != DType::F64) expect_real("sum", op.sum);
    expect_contiguous("sum", op.sum);
  }
  static Axis axis(const auto& op) { return op.attrs.axis; }
};

struct Barrier : Collective {
  static constexpr std::string_view kName = "barrier";

  static Axis axis(const auto& /*op*/) { return Axis::World; }
};

}  // namespace ops
}  // namespace trimtab
