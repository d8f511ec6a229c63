#pragma once

// Which experts a token goes to. Routing is held densely, with a column for each expert and zeros
// for those that are not chosen, so that no shape follows from it.

#include "ops/definition.h"

namespace trimtab {

struct RouteAttrs {
  static constexpr int64_t kMostExperts = 1024;

  int64_t top_k = 0;
  bool normalised = true;  ///< The chosen scores are divided by their sum.
  bool sigmoid = false;    ///< Scores are that of each logit, and not a softmax.
  float scale = 1;         ///< Of the weights.
  /// Experts are chosen from the `top_groups` groups whose two best have the highest sum.
  int64_t groups = 1;
  int64_t top_groups = 1;
};

struct BalanceAttrs {
  int64_t layers;
  float coefficient;
};

namespace ops {

/// Gives each token's top_k experts their scores for weights. The bias counts only in the choice.
struct Route : Definition {
  static constexpr std::string_view kName = "route";
  using Attrs = RouteAttrs;
  template <class T>
  struct Operands {
    T logits = operand<T>("logits", Read);
    T bias = operand<T>("bias", Read, kOptional);
    T weights = operand<T>("weights", Write);
    T scores = operand<T>("scores", Write);
    T chosen = operand<T>("chosen", Write);  ///< 1 or 0.
  };
  template <class T>
  using Parts = Blocks<T>;

  static void check(const auto& op) {
    const RouteAttrs& by = op.attrs;
    const int64_t experts = op.logits.cols;
    require(experts <= RouteAttrs::kMostExperts && by.groups > 0 && experts % by.groups == 0 &&
                by.top_groups <= by.groups && by.top_k > 0 &&
                by.top_k <= by.top_groups * (experts / by.groups) &&
                (by.groups == 1 || experts / by.groups > 1),
            "the chosen groups must hold top_k experts, and two or more each",
            {{"experts", experts}, {"top_k", by.top_k}, {"groups", by.groups}});
    expect("logits", op.logits, DType::F32, op.logits.rows, experts);
    expect("bias", op.bias, DType::F32, kOneRow, experts);
    expect_like("weights", op.weights, op.logits);
    expect_like("scores", op.scores, op.logits);
    expect_like("chosen", op.chosen, op.logits);
  }
  static Parts<int64_t> scratch(const auto& op, const Target& target) {
    return row_blocks(1, op.logits, target);
  }
  /// What topk returns, each time that it is called on a block.
  static int64_t library_bytes(const auto& op, const Target& target) {
    if (!is_aten(target)) return 0;
    const int64_t most = std::max(op.attrs.top_k, 2 * op.attrs.groups);
    return 6 * tensor_bytes(8 * block_rows(op.logits, target.device) * most, target.device);
  }
};

/// `dscores` is what the balancing loss adds to the gradient of a softmax's scores.
struct RouteBackward : Definition {
  static constexpr std::string_view kName = "route_backward";
  using Attrs = RouteAttrs;
  template <class T>
  struct Operands {
    T weights = operand<T>("weights", Read);
    T scores = operand<T>("scores", Read);
    T dweights = operand<T>("dweights", Read);
    T dscores = operand<T>("dscores", Read, kOptional);
    T dlogits = operand<T>("dlogits", Write);
  };
  template <class T>
  using Parts = Blocks<T>;

  static void check(const auto& op) {
    require(!(op.dscores && op.attrs.sigmoid), "only a softmax takes dscores");
    expect("weights", op.weights, DType::F32, op.weights.rows, op.weights.cols);
    expect_like("scores", op.scores, op.weights);
    expect_like("dweights", op.dweights, op.weights);
    expect_like("dscores", op.dscores, op.weights);
    expect_like("dlogits", op.dlogits, op.weights);
  }
  static Parts<int64_t> scratch(const auto& op, const Target& target) {
    return row_blocks(1, op.weights, target);
  }
  static int64_t library_bytes(const auto& op, const Target& target) {
    return is_aten(target) ? 2 * tensor_bytes(4 * op.weights.rows.capacity, target.device) : 0;
  }
};

/// The balancing loss of each packed row: the number of experts, times the sum over them of the
/// mean of `chosen` times the mean of `scores`. Those two are sums over the layers, and the means
/// are over the row's tokens and the layers. `losses` has each token's term of it. `dscores` is the
/// gradient for any one layer, times the coefficient and the step's row_scale. A row of one token
/// is padding, and has none.
struct Balance : Definition {
  static constexpr std::string_view kName = "balance";
  using Attrs = BalanceAttrs;
  template <class T>
  struct Operands {
    T chosen = operand<T>("chosen", Read);
    T scores = operand<T>("scores", Read);
    T row_ends = operand<T>("row_ends", Read);
    T losses = operand<T>("losses", Write);
    T dscores = operand<T>("dscores", Write);
  };
  template <class T>
  struct Parts {
    T sums = part<T>("sums");
  };

  static void check(const auto& op) {
    expect("chosen", op.chosen, DType::F32, op.chosen.rows, op.chosen.cols);
    expect_like("scores", op.scores, op.chosen);
    expect("row_ends", op.row_ends, DType::I32, {op.row_ends.rows.capacity, Symbol::Rows}, 1);
    expect("losses", op.losses, DType::F32, op.chosen.rows, 1);
    expect_like("dscores", op.dscores, op.chosen);
    expect_contiguous("dscores", op.dscores);
  }
  static Parts<int64_t> scratch(const auto& op, const Target& target) {
    return {is_aten(target) ? op.chosen.rows.capacity * op.chosen.cols : 0};
  }
  static int64_t library_bytes(const auto& op, const Target& target) {
    return is_aten(target) ? 8 * tensor_bytes(4 * op.chosen.rows.capacity, target.device) : 0;
  }
};

}  // namespace ops
}  // namespace trimtab
