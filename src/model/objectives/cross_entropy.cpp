#include <algorithm>

#include "model/head.h"
#include "model/objective.h"
#include "ops/kinds/sum.h"

namespace trimtab {
namespace {

class TokenCrossEntropy final : public Objective {
 public:
  View emit_loss(Pass& pass, const View& stream, const View& loss_sum) const override {
    const HeadResult head = head_forward(pass, stream);
    pass.builder.emit<ops::Sum>({.in = head.losses, .total = loss_sum}, {},
                                {.copies = pass.model.partition.tensor_ranks});
    return pass.training ? head.backward() : View{};
  }

  [[nodiscard]] double denominator(const StepCounts& counts) const override {
    return static_cast<double>(std::max<int64_t>(counts.supervised, 1));
  }
};

}  // namespace

std::unique_ptr<Objective> token_cross_entropy() { return std::make_unique<TokenCrossEntropy>(); }

}  // namespace trimtab
