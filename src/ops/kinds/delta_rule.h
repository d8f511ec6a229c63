#pragma once

#include "ops/cpu_tiles.h"
#include "ops/definition.h"

namespace trimtab {

struct DeltaRuleAttrs {
  int64_t key_dim;
  int64_t longest_row;
};

namespace ops {

/// log_decay = -exp(log_rate) softplus(a + bias); beta = sigmoid(b)
struct DeltaGates : Definition {
  static constexpr std::string_view kName = "delta_gates";
  template <class T>
  struct Operands {
    T a = operand<T>("a", Read);
    T b = operand<T>("b", Read);
    T log_rate = operand<T>("log_rate", Read);
    T bias = operand<T>("bias", Read);
    T log_decay = operand<T>("log_decay", Write);
    T beta = operand<T>("beta", Write);
  };
  template <class T>
  using Parts = Blocks<T>;

  static void expect_gates(const auto& op) {
    expect_real("a", op.a);
    expect_like("b", op.b, op.a);
    expect("log_rate", op.log_rate, DType::F32, kOneRow, op.a.cols);
    expect_like("bias", op.bias, op.log_rate);
    expect("log_decay", op.log_decay, DType::F32, op.a.rows, op.a.cols);
  }
  static void check(const auto& op) {
    expect_gates(op);
    expect_like("beta", op.beta, op.log_decay);
  }
  static Parts<int64_t> scratch(const auto& op, const Target& target) {
    return row_blocks(2, op.a, target);
  }
};

struct DeltaGatesBackward : DeltaGates {
  static constexpr std::string_view kName = "delta_gates_backward";
  template <class T>
  struct Operands {
    T a = operand<T>("a", Read);
    T b = operand<T>("b", Read);
    T log_rate = operand<T>("log_rate", Read);
    T bias = operand<T>("bias", Read);
    T log_decay = operand<T>("log_decay", Read);
    T dlog_decay = operand<T>("dlog_decay", Read);
    T dlog_beta = operand<T>("dlog_beta", Read);
    T da = operand<T>("da", Write);
    T db = operand<T>("db", Write);
    T dlog_rate = operand<T>("dlog_rate", Update, kOptional);
    T dbias = operand<T>("dbias", Update, kOptional);
  };

  static void check(const auto& op) {
    expect_gates(op);
    expect_like("dlog_decay", op.dlog_decay, op.log_decay);
    expect_like("dlog_beta", op.dlog_beta, op.log_decay);
    expect_like("da", op.da, op.a);
    expect_like("db", op.db, op.a);
    expect_like("dlog_rate", op.dlog_rate, op.log_rate);
    expect_like("dbias", op.dbias, op.log_rate);
  }
};

/// What the scratch of the delta rule follows from.
struct DeltaRuleShape {
  /// The tokens whose updates of the state are solved for together.
  static constexpr int64_t kChunk = 64;

  int64_t heads;  ///< Of values.
  int64_t group;  ///< Of those, for each head of queries and keys.
  int64_t key_dim;
  int64_t value_dim;

  static DeltaRuleShape of(const auto& op) {
    const int64_t heads = op.beta.cols;
    return {heads, heads / (op.k.cols / op.attrs.key_dim), op.attrs.key_dim, op.v.cols / heads};
  }

  [[nodiscard]] int64_t state() const { return key_dim * value_dim; }
  /// Of the cpu set's tiles, any of which holds a chunk's keys, values or pairs of tokens.
  [[nodiscard]] int64_t width() const {
    return round_up(std::max({key_dim, value_dim, kChunk}), cpu_tile::kWidestPanel);
  }
  /// The chunks that the aten set works on at once.
  static constexpr int64_t span(int64_t tokens, Device device) {
    return std::min<int64_t>(ceil_div(tokens, kChunk), device == Device::Cpu ? 4 : 32);
  }
};

/// The gated delta rule. Each value head has a state S, [key_dim, value_dim], which starts as zeros
/// in each packed row. A token multiplies it by exp(log_decay), adds k beta (v - k S) to it, and
/// gives out = q S. Value heads share queries and keys in groups.
///
/// Kernels take a chunk of tokens at a time. With D[i, j] the decay from token j to token i, and
/// c[i] that from the chunk's start, the rows U of beta (v - k S) solve a triangular system:
///   (I + A) U = beta (V - c K S), where A = beta D K K' below the diagonal.
/// Then out = c Q S + (D Q K') U, and the next state is c[last] S + (D[last] K)' U.
///
/// With `first_state` there is one row, which goes on from that unless its first position is 0.
struct DeltaRule : Definition {
  static constexpr std::string_view kName = "delta_rule";
  using Attrs = DeltaRuleAttrs;
  template <class T>
  struct Operands {
    T q = operand<T>("q", Read);
    T k = operand<T>("k", Read);
    T v = operand<T>("v", Read);
    T log_decay = operand<T>("log_decay", Read);
    T beta = operand<T>("beta", Read);
    T positions = operand<T>("positions", Read);
    T row_ends = operand<T>("row_ends", Read);
    T out = operand<T>("out", Write);
    T first_state = operand<T>("first_state", Read, kOptional);
    T last_state = operand<T>("last_state", Write, kOptional);
  };
  template <class T>
  struct Parts {
    T tiles = part<T>("tiles");
    T states = part<T>("states");
    T history = part<T>("history");  ///< What the backward keeps as it runs the forward again.
    T panels = part<T>("panels");
  };

  static void expect_inputs(const auto& op) {
    const auto [key_dim, longest_row] = op.attrs;
    const Extent tokens = op.q.rows;
    const int64_t heads = op.beta.cols;
    require(key_dim > 0 && op.q.cols >= key_dim && op.q.cols % key_dim == 0 && heads > 0 &&
                heads % (op.q.cols / key_dim) == 0 && op.v.cols % heads == 0,
            "q and v must hold whole heads, and q's must divide v's",
            {{"q.cols", op.q.cols}, {"v.cols", op.v.cols}, {"key_dim", key_dim}, {"heads", heads}});
    require(longest_row > 0 && longest_row <= tokens.capacity,
            "the longest row must fit the token capacity",
            {{"longest_row", longest_row}, {"capacity", tokens.capacity}});
    expect_real("q", op.q);
    expect_like("k", op.k, op.q);
    expect("v", op.v, op.q.dtype, tokens, op.v.cols);
    expect("beta", op.beta, DType::F32, tokens, heads);
    expect_like("log_decay", op.log_decay, op.beta);
    expect("positions", op.positions, DType::I32, tokens, 1);
    expect("row_ends", op.row_ends, DType::I32, {op.row_ends.rows.capacity, Symbol::Rows}, 1);
    expect("first_state", op.first_state, DType::F32, kOneRow, key_dim * op.v.cols);
  }
  static void check(const auto& op) {
    expect_inputs(op);
    expect_like("out", op.out, op.v);
    expect_like("last_state", op.last_state, op.first_state);
  }

  static Parts<int64_t> scratch(const auto& op, const Target& target) {
    constexpr int64_t kChunk = DeltaRuleShape::kChunk;
    constexpr int64_t kBackward = requires { op.dout; } ? 1 : 0;
    const DeltaRuleShape shape = DeltaRuleShape::of(op);
    if (is_aten(target)) {
      const int64_t tokens = op.q.rows.capacity;
      const int64_t span = DeltaRuleShape::span(tokens, target.device);
      const int64_t of_token = 4 * shape.key_dim + (2 + 2 * kBackward) * shape.value_dim +
                               (4 + kBackward) * kChunk + 3 + 2 * kBackward;
      const int64_t states = shape.heads * shape.state();
      return {.tiles = span * kChunk * shape.heads * of_token,
              .states = (1 + kBackward) * (span + 1) * states,
              .history = kBackward * ceil_div(tokens, span * kChunk) * states};
    }
    const int64_t threads = target.threads;
    const int64_t chunks = ceil_div(op.attrs.longest_row, kChunk);
    return {.tiles = shares(threads,
                            (10 + 9 * kBackward) * kChunk * cpu_tile::padded_stride(shape.width())),
            .states = shares(threads, shape.group * shape.state()),
            .history = shares(threads, kBackward * chunks * shape.group *
                                           (shape.state() + kChunk * shape.value_dim)),
            .panels = shares(threads, std::max(shape.width(), 2 * kChunk) * shape.width())};
  }
  /// A flag for each token of a span, and the addresses of a batched solve.
  static int64_t library_bytes(const auto& op, const Target& target) {
    if (!is_aten(target)) return 0;
    const int64_t span = DeltaRuleShape::span(op.q.rows.capacity, target.device);
    return 3 * tensor_bytes(span * (DeltaRuleShape::kChunk + 8 * op.beta.cols), target.device);
  }

  /// Of so many products with the state, and so many with a chunk's pairs of tokens.
  static double product_flops(int with_state, int with_pairs, const auto& op, const Batch& batch) {
    const int64_t depth = with_state * op.attrs.key_dim + with_pairs * DeltaRuleShape::kChunk;
    return 2 * batch.rows_of(op.v) * static_cast<double>(op.v.cols * depth);
  }
  static double flops(const auto& op, const Batch& batch) { return product_flops(3, 3, op, batch); }
};

/// The gradient of beta's logarithm is what the chunks give without a division.
struct DeltaRuleBackward : DeltaRule {
  static constexpr std::string_view kName = "delta_rule_backward";
  template <class T>
  struct Operands {
    T q = operand<T>("q", Read);
    T k = operand<T>("k", Read);
    T v = operand<T>("v", Read);
    T log_decay = operand<T>("log_decay", Read);
    T beta = operand<T>("beta", Read);
    T positions = operand<T>("positions", Read);
    T row_ends = operand<T>("row_ends", Read);
    T dout = operand<T>("dout", Read);
    T dq = operand<T>("dq", Write);
    T dk = operand<T>("dk", Write);
    T dv = operand<T>("dv", Write);
    T dlog_decay = operand<T>("dlog_decay", Write);
    T dlog_beta = operand<T>("dlog_beta", Write);
    T first_state = operand<T>("first_state", Read, kOptional);
    T dstate = operand<T>("dstate", Update, kOptional);  ///< Of the last, and then of the first.
  };

  static void check(const auto& op) {
    expect_inputs(op);
    expect_like("dout", op.dout, op.v);
    expect_like("dq", op.dq, op.q);
    expect_like("dk", op.dk, op.k);
    expect_like("dv", op.dv, op.v);
    expect_like("dlog_decay", op.dlog_decay, op.beta);
    expect_like("dlog_beta", op.dlog_beta, op.beta);
    expect_like("dstate", op.dstate, op.first_state);
  }
  static double flops(const auto& op, const Batch& batch) { return product_flops(8, 8, op, batch); }
};

}  // namespace ops
}  // namespace trimtab
