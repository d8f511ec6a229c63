#include "model/head.h"

#include <ranges>

#include "model/linear.h"
#include "model/norm.h"
#include "model/supervised.h"
#include "model/tensor_group.h"
#include "ops/kinds/convert.h"
#include "ops/kinds/head.h"
#include "ops/kinds/scale.h"
#include "ops/kinds/zero.h"

namespace trimtab {
namespace {

/// From the rank's own words. In evaluation nothing reads them, so they are taken out.
struct Gradients {
  View dx;
  View dreduced;
};

/// The head's ops on the normed tokens x.
class Logits {
 public:
  Logits(Pass& pass, const View& x, bool weighed)
      : pass_(pass),
        slices_(pass.model.head.slices),
        lora_(pass.model.head.lora ? &*pass.model.head.lora : nullptr),
        ranks_(pass.model.partition.tensor_ranks),
        x_(x),
        reduced_(lora_ != nullptr ? lora_reduce(pass, *lora_, x) : View{}),
        losses_(per_token("losses", 1)),
        hits_(per_token("hits", 1)) {
    const bool trains = lora_ != nullptr || pass.model.parameter(slices_.front()).trainable;
    slices_.size() == 1 && ranks_ == 1 && !(weighed && trains && pass.training) ? one_pass()
                                                                                : first_pass();
  }

  /// Its backward gives the gradient of x.
  [[nodiscard]] HeadResult result() const {
    return {losses_, hits_, [self = *this](const View& weights) { return self.backward(weights); }};
  }

 private:
  [[nodiscard]] View per_token(const char* name, int64_t cols, DType dtype = DType::F32) const {
    return cols == 0 ? View{} : pass_.builder.activation(name, dtype, x_.rows, cols);
  }

  [[nodiscard]] Gradients new_gradients(DType dtype) const {
    return {per_token("head.dx", x_.cols, dtype), per_token("head.dreduced", reduced_.cols, dtype)};
  }

  /// Emits one of the head's ops for a slice, with the operands that they all have filled in.
  template <class Kind>
  void apply(ParameterId id, Kind::template Operands<View> operands) const {
    const Span& words = pass_.model.parameter(id).rows;
    const Fused b = lora_ != nullptr ? lora_->b : Fused{};
    const auto words_of = [&](const View& matrix) {
      return matrix ? matrix.piece(words.skipped * matrix.cols, words.size, matrix.cols) : matrix;
    };
    operands.x = x_;
    operands.weight = pass_.weights.value({id});
    operands.u = reduced_;
    operands.b = words_of(pass_.weights.value(b));
    operands.labels = pass_.inputs.labels;
    if constexpr (requires { operands.dweight; }) {
      if (pass_.training) {
        operands.dweight = pass_.weights.gradient({id});
        operands.db = words_of(pass_.weights.gradient(b));
      }
    }
    pass_.builder.emit<Kind>(operands,
                             {.lora_scale = lora_ != nullptr ? lora_->scale : 0,
                              .first_word = words.skipped,
                              .softcap = pass_.model.architecture.logit_softcap},
                             {.cut = words.cut()});
  }

  [[nodiscard]] View backward(const View& weights) const {
    const Gradients gradients = logsumexp_ ? second_pass(weights) : of_one_pass_;
    if (weights && !logsumexp_)
      pass_.builder.emit<ops::Scale>({.in = gradients.dx, .factor = weights, .out = gradients.dx});
    if (lora_ != nullptr) lora_reduce_backward(pass_, *lora_, x_, gradients.dreduced, gradients.dx);
    return gradients.dx;
  }

  void one_pass() {
    of_one_pass_ = new_gradients(pass_.dtype);
    apply<ops::HeadLoss>(
        slices_.front(),
        {.losses = losses_, .hits = hits_, .dx = of_one_pass_.dx, .du = of_one_pass_.dreduced});
  }

  void first_pass() {
    constexpr int64_t kWidth = ops::HeadStatistics::kWidth;
    Builder& builder = pass_.builder;
    const int64_t width = kWidth * std::ssize(slices_);
    const View statistics = per_token("head.statistics", ranks_ * width);
    const View own = own_columns(pass_, statistics);
    // Each rank fills its own columns among zeros, so that their sum has those of all.
    if (ranks_ > 1) builder.emit<ops::Zero>({.out = statistics});
    for (std::size_t i = 0; i < slices_.size(); ++i) {
      apply<ops::HeadStatistics>(
          slices_[i], {.statistics = own.columns(kWidth * static_cast<int64_t>(i), kWidth)});
    }
    builder.all_reduce(statistics, Axis::Tensor);
    logsumexp_ = per_token("head.logsumexp", 1);
    builder.emit<ops::HeadCombine>(
        {.statistics = statistics, .logsumexp = logsumexp_, .losses = losses_, .hits = hits_});
  }

  [[nodiscard]] Gradients second_pass(const View& weights) const {
    Builder& builder = pass_.builder;
    const Gradients sums = new_gradients(DType::F32);
    for (const View& sum : {sums.dx, sums.dreduced}) {
      if (sum) builder.emit<ops::Zero>({.out = sum});
    }
    // Backwards, so that the slice that is still present is used again.
    for (const ParameterId slice : std::views::reverse(slices_)) {
      apply<ops::HeadBackward>(
          slice, {.logsumexp = logsumexp_, .weights = weights, .dx = sums.dx, .du = sums.dreduced});
    }
    if (pass_.dtype == DType::F32) return sums;

    const Gradients narrow = new_gradients(pass_.dtype);
    builder.emit<ops::Convert>({.in = sums.dx, .out = narrow.dx});
    if (sums.dreduced) builder.emit<ops::Convert>({.in = sums.dreduced, .out = narrow.dreduced});
    return narrow;
  }

  Pass& pass_;
  const Fused& slices_;
  const Lora* lora_;
  int ranks_;
  View x_;
  View reduced_;
  View losses_;
  View hits_;
  Gradients of_one_pass_;
  View logsumexp_;  ///< Only with two passes.
};

HeadResult logits_of(Pass& pass, const View& x, bool weighed) {
  const float scale = pass.model.architecture.logit_scale;
  const HeadResult head = Logits(pass, pass.scaled(x, scale, /*in_place=*/true), weighed).result();
  return {head.values, head.hits, [=, &pass](const View& weights) {
            return pass.scaled(head.backward(weights), scale, /*in_place=*/true);
          }};
}

/// Each rank of a tensor group has the whole row, and gives an equal term of each gradient.
HeadResult scores_of(Pass& pass, const View& x) {
  const View scores = pass.room("scores", DType::F32, x.rows, 1);
  const Fused& row = pass.model.score;
  pass.builder.emit<ops::Matmul>({.a = x, .b = pass.weights.value(row), .out = scores},
                                 {.transpose_b = true});
  return {scores, {}, [=, &pass](const View& weights) {
            const float share = 1 / static_cast<float>(pass.model.partition.tensor_ranks);
            const View d = pass.room("scores.gradient", pass.dtype, x.rows, 1);
            const View dx = pass.beside(x, ".gradient");
            pass.builder.emit<ops::Convert>({.in = weights, .out = d});
            pass.builder.emit<ops::Matmul>({.a = d, .b = pass.weights.value(row), .out = dx},
                                           {.alpha = share});
            if (const View drow = pass.weights.gradient(row)) {
              pass.builder.emit<ops::Matmul>({.a = d, .b = x, .addend = drow, .out = drow},
                                             {.transpose_a = true, .alpha = share});
            }
            return dx;
          }};
}

}  // namespace

HeadResult head_forward(Pass& pass, const View& stream, bool weighed) {
  const View x = gather_tokens(pass, stream);
  const View chosen = supervised_rows(pass, x);
  const Normed normed = norm_forward(pass, pass.model.final_norm, chosen);
  const HeadResult head =
      pass.model.score.empty() ? logits_of(pass, normed.y, weighed) : scores_of(pass, normed.y);
  return {head.values, head.hits, [=, &pass](const View& weights) {
            const View dnormed = head.backward(weights);
            // The norm's backward is linear, so each rank takes its own term through it.
            const View dchosen =
                norm_backward(pass, pass.model.final_norm, chosen, normed.rstd, dnormed, {});
            return sum_tokens(pass, with_rows_of(pass, dchosen, x));
          }};
}

View whole_logits(Pass& pass, const View& stream) {
  const Model& model = pass.model;
  const View chosen = supervised_rows(pass, gather_tokens(pass, stream));
  const View x = pass.scaled(norm_forward(pass, model.final_norm, chosen).y,
                             model.architecture.logit_scale, /*in_place=*/true);
  const int ranks = model.partition.tensor_ranks;
  const View all = pass.builder.add_buffer({.name = "logits",
                                            .rows = x.rows,
                                            .width = round_up(model.architecture.vocabulary, ranks),
                                            .purpose = Purpose::Logits});
  const View own = own_columns(pass, ranks > 1 ? pass.filled(all) : all);
  for (const ParameterId slice : model.head.slices) {
    const Span& words = model.parameter(slice).rows;
    multiply_weights(pass, {slice}, {.a = x, .out = own.columns(words.skipped, words.size)},
                     /*transpose_b=*/true);
  }
  if (const std::optional<Lora>& lora = model.head.lora) {
    pass.builder.emit<ops::Matmul>({.a = lora_reduce(pass, *lora, x),
                                    .b = pass.weights.value(lora->b),
                                    .addend = own,
                                    .out = own},
                                   {.transpose_b = true, .alpha = lora->scale});
  }
  pass.builder.all_reduce(all, Axis::Tensor);
  return all;
}

}  // namespace trimtab
