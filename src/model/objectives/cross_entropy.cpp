#include "model/head.h"
#include "model/objective.h"
#include "ops/kinds/sum.h"

namespace trimtab {
namespace {

class TokenCrossEntropy final : public Objective {
 public:
  View emit_loss(Pass& pass, const View& stream, const LossSums& sums) const override {
    const HeadResult head = head_forward(pass, stream, /*weighed=*/false);
    const Placement once{.copies = pass.model.partition.tensor_ranks};
    pass.builder.emit<ops::Sum>({.in = head.values, .total = sums.loss}, {}, once);
    pass.builder.emit<ops::Sum>({.in = head.hits, .total = sums.hits}, {}, once);
    return pass.training ? head.backward({}) : View{};
  }
};

}  // namespace

std::unique_ptr<Objective> token_cross_entropy() { return std::make_unique<TokenCrossEntropy>(); }

}  // namespace trimtab
