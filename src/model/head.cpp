#include "model/head.h"

#include <ranges>

#include "model/linear.h"
#include "model/norm.h"
#include "model/supervised.h"
#include "model/tensor_group.h"
#include "ops/kinds/convert.h"
#include "ops/kinds/head.h"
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
  Logits(Pass& pass, const View& x)
      : pass_(pass),
        slices_(pass.model.head.slices),
        lora_(pass.model.head.lora ? &*pass.model.head.lora : nullptr),
        ranks_(pass.model.partition.tensor_ranks),
        x_(x),
        reduced_(lora_ != nullptr ? lora_reduce(pass, *lora_, x) : View{}),
        losses_(per_token("losses", 1)) {}

  /// Returns the losses, and the gradient of x.
  std::pair<View, View> emit() {
    const Gradients gradients = slices_.size() == 1 && ranks_ == 1 ? one_pass() : two_passes();
    if (lora_ != nullptr && pass_.training)
      lora_reduce_backward(pass_, *lora_, x_, gradients.dreduced, gradients.dx);
    return {losses_, gradients.dx};
  }

 private:
  View per_token(const char* name, int64_t cols, DType dtype = DType::F32) {
    return cols == 0 ? View{} : pass_.builder.activation(name, dtype, x_.rows, cols);
  }

  Gradients new_gradients(DType dtype) {
    return {per_token("head.dx", x_.cols, dtype), per_token("head.dreduced", reduced_.cols, dtype)};
  }

  /// Emits one of the head's ops for a slice, with the operands that they all have filled in.
  template <class Kind>
  void apply(ParameterId id, Kind::template Operands<View> operands) {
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

  Gradients one_pass() {
    const Gradients gradients = new_gradients(pass_.dtype);
    apply<ops::HeadLoss>(slices_.front(),
                         {.losses = losses_, .dx = gradients.dx, .du = gradients.dreduced});
    return gradients;
  }

  Gradients two_passes() {
    Builder& builder = pass_.builder;
    const int64_t width = 2 * std::ssize(slices_);
    const View statistics = per_token("head.statistics", ranks_ * width);
    const View own = own_columns(pass_, statistics);
    // Each rank fills its own columns among zeros, so that their sum has those of all.
    if (ranks_ > 1) builder.emit<ops::Zero>({.out = statistics});
    for (std::size_t i = 0; i < slices_.size(); ++i) {
      const View pair = own.columns(2 * static_cast<int64_t>(i), 2);
      apply<ops::HeadStatistics>(slices_[i], {.statistics = pair});
    }
    builder.all_reduce(statistics, Axis::Tensor);
    const View logsumexp = per_token("head.logsumexp", 1);
    builder.emit<ops::HeadCombine>(
        {.statistics = statistics, .logsumexp = logsumexp, .losses = losses_});
    if (!pass_.training) return {};

    const Gradients sums = new_gradients(DType::F32);
    for (const View& sum : {sums.dx, sums.dreduced}) {
      if (sum) builder.emit<ops::Zero>({.out = sum});
    }
    // Backwards, so that the slice that is still present is used again.
    for (const ParameterId slice : std::views::reverse(slices_))
      apply<ops::HeadBackward>(slice, {.logsumexp = logsumexp, .dx = sums.dx, .du = sums.dreduced});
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
};

}  // namespace

HeadResult head_forward(Pass& pass, const View& stream) {
  const View x = gather_tokens(pass, stream);
  const View chosen = supervised_rows(pass, x);
  const Normed normed = norm_forward(pass, pass.model.final_norm, chosen);
  const float scale = pass.model.architecture.logit_scale;
  const auto [losses, dscaled] =
      Logits(pass, pass.scaled(normed.y, scale, /*in_place=*/true)).emit();
  return {losses, [=, &pass] {
            const View dnormed = pass.scaled(dscaled, scale, /*in_place=*/true);
            // The norm's backward is linear, so each rank takes its own term through it.
            const View dchosen =
                norm_backward(pass, pass.model.final_norm, chosen, normed.rstd, dnormed, {});
            return sum_tokens(pass, with_rows_of(pass, dchosen, x));
          }};
}

}  // namespace trimtab
