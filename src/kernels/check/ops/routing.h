#pragma once

#include <cmath>

#include "kernels/check/catalog.h"
#include "kernels/check/ops/head.h"
#include "ops/kinds/routing.h"

namespace trimtab::checks {

/// 1 for the highest along the last dimension, and 0 for the others.
inline at::Tensor highest(const at::Tensor& x, int64_t count) {
  return x.ge(std::get<0>(x.topk(count)).narrow(-1, count - 1, 1));
}

inline void route(Formula& f) {
  const auto& attrs = f.attrs<RouteAttrs>();
  const Exact logits = f.in("logits");
  const Exact scores = attrs.sigmoid ? sigmoid(logits) : exp(logits - logsumexp(logits));
  at::Tensor merits = f.has("bias") ? scores.value + f.in("bias").value : scores.value;
  if (attrs.groups > 1) {
    const at::Tensor groups = merits.unflatten(1, {attrs.groups, -1});
    const at::Tensor kept = highest((groups * highest(groups, 2)).sum(2), attrs.top_groups);
    merits = groups.masked_fill(kept.logical_not().unsqueeze(2), -INFINITY).flatten(1);
  }
  const at::Tensor chosen = highest(merits, attrs.top_k);
  const Exact own = only(scores, chosen);
  f.write("scores", scores);
  f.write("chosen", Exact::given(chosen));
  f.write("weights", (attrs.normalised ? own / row_sum(own) : own) * attrs.scale);
}

inline void route_backward(Formula& f) {
  const auto& attrs = f.attrs<RouteAttrs>();
  const Exact weights = f.in("weights");
  const Exact scores = f.in("scores");
  // Of the logarithms of the scores.
  Exact dlogs = weights * f.in("dweights");
  if (attrs.normalised) dlogs = dlogs - weights * row_sum(dlogs) * (1 / attrs.scale);
  const auto through_softmax = [&](const Exact& d) { return d - scores * row_sum(d); };
  if (attrs.sigmoid) {
    f.write("dlogits", dlogs * (1 - scores));
    return;
  }
  if (!attrs.normalised) dlogs = through_softmax(dlogs);
  f.write("dlogits", f.has("dscores") ? dlogs + through_softmax(scores * f.in("dscores")) : dlogs);
}

inline void balance(Formula& f) {
  const auto [layers, coefficient] = f.attrs<BalanceAttrs>();
  std::vector<Exact> slopes;
  for (int64_t row = 0, first = 0; row < f.values("row_ends").size(0); ++row) {
    const auto end = f.values("row_ends")[row].item<int64_t>();
    const auto count = static_cast<double>((end - first) * layers);
    const auto experts = static_cast<double>(f.values("chosen").size(1));
    const Exact shares = Terms::rows_of(f.in("chosen").slice(0, first, end)).total() * (1 / count);
    slopes.insert(slopes.end(), index_of(end - first),
                  shares * (end - first > 1 ? experts / count : 0));
    first = end;
  }
  f.write("losses", row_sum(joined(slopes, 0) * f.in("scores")));
  f.write("dscores", joined(slopes, 0) * coefficient * kTrialScalars.row_scale);
}

inline void routing_cases(Checker& c) {
  constexpr int64_t kExperts = 12;
  for (const RouteAttrs& attrs :
       {RouteAttrs{3}, {3, false}, {3, true, true, 2.5F, 4, 2}, {2, false, true}}) {
    Operand weights = c.per_token(kExperts);
    Operand scores = weights;
    const auto found = c.run<ops::Route>(
        {weights, attrs.sigmoid ? c.fixed(1, kExperts) : Operand{}, weights, weights, weights},
        attrs);
    weights.values = found.weights;
    scores.values = found.scores;
    const Operand dscores = attrs.sigmoid ? Operand{} : c.per_token(kExperts);
    c.run<ops::RouteBackward>({weights, scores, c.per_token(kExperts), dscores, weights}, attrs);
    if (attrs.sigmoid) continue;
    weights.values = found.chosen;
    weights.margin = 0;
    c.run<ops::Balance>({weights, scores, c.packed_rows().ends, c.per_token(), weights}, {2, 0.1F});
  }
}

inline OpChecks routing_checks() {
  return {{{ops::Route::kName, route},
           {ops::RouteBackward::kName, route_backward},
           {ops::Balance::kName, balance}},
          routing_cases};
}

}  // namespace trimtab::checks
