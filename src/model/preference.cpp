#include "model/preference.h"

#include "model/head.h"

namespace trimtab {

View Preference::emit_loss(Pass& pass, const View& stream, const LossSums& /*sums*/) const {
  const HeadResult head = head_forward(pass, stream, /*weighed=*/true);
  fetch_result(pass.builder, head.values, Result::TokenValues);
  if (head.hits) fetch_result(pass.builder, head.hits, Result::TokenHits);
  return pass.training ? head.backward(feed_weights(pass.builder, head.values.rows)) : View{};
}

}  // namespace trimtab
