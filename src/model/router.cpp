#include "model/router.h"

#include <cmath>
#include <utility>

#include "model/norm.h"
#include "model/sequences.h"
#include "ops/kinds/column_sum.h"
#include "ops/kinds/convert.h"
#include "ops/kinds/convolution.h"
#include "ops/kinds/residual.h"
#include "ops/kinds/sum.h"

namespace trimtab {

Router::Router(const RouterSpec& spec, ModuleBuilder& modules, const std::string& prefix)
    : route_(spec.route), layer_(modules.count_routed_layer()) {
  const Architecture& a = modules.architecture();
  const std::string module = prefix + spec.module;
  const LinearModule linear{spec.scaled ? module + ".proj" : module,
                            {Span{a.experts.count}},
                            /*exact=*/true,
                            /*bare=*/!spec.scaled};
  logits_ = modules.from_stream(prefix + "router_logits", {linear}, spec.bias);
  logits_.in_fp32 = true;
  if (spec.corrected)
    correction_ = {modules.buffer(module + ".e_score_correction_bias", a.experts.count, 0)};
  if (!spec.scaled) return;
  norm_ = Norm{modules.factors(module, "scale", a.hidden)};
  logit_scale_ = 1 / std::sqrt(static_cast<float>(a.hidden));
  factors_ = {modules.factors(module, "per_expert_scale", a.experts.count)};
}

Router::Routed Router::forward(Pass& pass, const View& x) const {
  const auto input = [this, &pass](const View& stream) {
    return norm_ ? norm_forward(pass, *norm_, stream) : Normed{stream, {}};
  };
  const LinearResult logits = linear_forward(pass, logits_, input(x).y);
  const View weights = pass.beside(logits.y, ".weights");
  const View scores = pass.beside(logits.y, ".scores");
  const View chosen = pass.beside(logits.y, ".chosen");
  pass.builder.emit<ops::Route>({.logits = pass.scaled(logits.y, logit_scale_, /*in_place=*/true),
                                 .bias = pass.weights.value(correction_),
                                 .weights = weights,
                                 .scores = scores,
                                 .chosen = chosen},
                                route_);
  count(pass, chosen, scores);

  const auto backward = [=, this, &pass](const View& dweights, const View& stream) {
    if (const View dfactors = pass.weights.gradient(factors_)) {
      pass.builder.emit<ops::ConvolutionGradient>({.in = weights,
                                                   .positions = pass.inputs.positions,
                                                   .dout = dweights,
                                                   .dweight = dfactors});
    }
    const View wide = pass.beside(weights, ".dlogits");
    pass.builder.emit<ops::RouteBackward>({.weights = weights,
                                           .scores = scores,
                                           .dweights = scaled(pass, dweights),
                                           .dscores = pass.routing.dscores,
                                           .dlogits = wide},
                                          route_);
    const View dlogits = pass.room(logits_.name + ".gradient", pass.dtype, wide.rows, wide.cols);
    pass.builder.emit<ops::Convert>(
        {.in = pass.scaled(wide, logit_scale_, /*in_place=*/true), .out = dlogits});
    const Normed normed = input(stream);
    const View dx = linear_backward_term(pass, logits_, normed.y, logits.adapted, dlogits);
    return norm_ ? norm_backward(pass, *norm_, stream, normed.rstd, dx, {}) : dx;
  };
  return {scaled(pass, weights), backward};
}

void Router::count(Pass& pass, const View& chosen, const View& scores) const {
  const RoutingSums& sums = pass.routing;
  if (sums.loads) {
    pass.builder.emit<ops::ColumnSum>(
        {.in = chosen, .total = sums.loads.piece(layer_ * chosen.cols, 1, chosen.cols)});
  }
  if (!sums.chosen) return;
  pass.builder.emit<ops::Residual>({.x = sums.chosen, .addend = chosen});
  pass.builder.emit<ops::Residual>({.x = sums.scores, .addend = scores});
}

View Router::scaled(Pass& pass, const View& weights) const {
  if (factors_.empty()) return weights;
  const View out = pass.beside(weights, ".scaled");
  pass.builder.emit<ops::Convolution>({.in = weights,  // of one tap
                                       .positions = pass.inputs.positions,
                                       .weight = pass.weights.value(factors_),
                                       .out = out});
  return out;
}

void begin_routing(Pass& pass, const View& loads) {
  const ExpertTraits& experts = pass.model.architecture.experts;
  pass.routing = {loads};
  if (!loads || experts.balance.value_or(0) == 0) return;
  const auto zeros = [&](const char* name) {
    return pass.filled(pass.room(name, DType::F32, pass.inputs.ids.rows, experts.count));
  };
  pass.routing.chosen = zeros("routers.chosen");
  pass.routing.scores = zeros("routers.scores");
}

void end_routing(Pass& pass, const View& total) {
  const RoutingSums sums = std::exchange(pass.routing, {});
  if (!sums.chosen) return;
  const Model& model = pass.model;
  const int ranks = model.partition.tensor_ranks;
  const View losses =
      pass.room("balancing_losses", DType::F32, pass.inputs.sequence_positions.rows, 1);
  pass.routing.dscores = pass.beside(sums.scores, ".gradient");
  const View dscores = room_by_sequence(pass, pass.routing.dscores);
  pass.builder.emit<ops::Balance>(
      {.chosen = by_sequence(pass, sums.chosen),
       .scores = by_sequence(pass, sums.scores),
       .row_ends = pass.inputs.sequence_ends,
       .losses = losses,
       .dscores = dscores},
      {model.routed_layers,
       model.architecture.experts.balance.value_or(0) / static_cast<float>(ranks)});
  sum_copies(pass, dscores, pass.routing.dscores);
  pass.builder.emit<ops::Sum>({.in = losses, .total = total}, {}, {.copies = ranks});
}

}  // namespace trimtab
