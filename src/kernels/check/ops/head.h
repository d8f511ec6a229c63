#pragma once

#include <ATen/TensorOperators.h>

#include "kernels/check/catalog.h"
#include "ops/kinds/head.h"

namespace trimtab::checks {

/// Zeros outside `where`.
inline Exact only(const Exact& x, const at::Tensor& where) {
  return x.moved([&](const at::Tensor& t) { return t * where; });
}

inline void on_logits(Formula& f) {
  const auto [lora_scale, first_word, softcap] = f.attrs<HeadAttrs>();
  Terms terms = Terms::of(f.in("x"), f.in("weight").transposed());
  if (f.has("u")) terms = terms + Terms::of(f.in("u") * lora_scale, f.in("b").transposed());
  const Exact logits = capped(terms.total(), softcap);
  const at::Tensor is_label =
      f.values("labels") == index_range(first_word, first_word + f.values("weight").size(0));
  const Exact target =
      only(logits, is_label).moved([](const at::Tensor& t) { return t.sum(1, /*keepdim=*/true); });
  const Exact total = f.is<ops::HeadBackward>() ? f.in("logsumexp") : logsumexp(logits);
  const Exact top = logits.moved([](const at::Tensor& t) { return t.amax(1, /*keepdim=*/true); });
  f.write("statistics", joined({total, target, top}, 1));
  f.write("hits", Exact::given(target.value >= top.value));
  f.write("losses", total - target);

  Exact dlogits = (exp(logits - total) - Exact::given(is_label)) * kTrialScalars.loss_scale;
  if (f.has("weights")) dlogits = dlogits * f.in("weights");
  dlogits = (softcap > 0 ? dlogits * slope_of_cap(logits, softcap) : dlogits).kept_as(f.narrow());
  if (f.has("dx")) f.add_to("dx", Terms::of(dlogits, f.in("weight")));
  if (f.has("dweight")) f.add_to("dweight", Terms::of(dlogits.transposed(), f.in("x")));
  if (f.has("du")) f.add_to("du", Terms::of(dlogits, f.in("b") * lora_scale));
  if (f.has("db")) f.add_to("db", Terms::of(dlogits.transposed(), f.in("u") * lora_scale));
}

inline void head_combine(Formula& f) {
  const at::Tensor all = f.values("statistics").unflatten(1, {-1, ops::HeadStatistics::kWidth});
  const Exact total = logsumexp(Exact::given(all.select(2, 0)));
  const Exact target = row_sum(Exact::given(all.select(2, 1)));
  f.write("logsumexp", total);
  f.write("losses", total - target);
  f.write("hits", Exact::given(target.value >= all.select(2, 2).amax(1, /*keepdim=*/true)));
}

inline DType head_narrow(const Example& example) { return example["x"].dtype; }

inline void head_case(Checker& c, float softcap) {
  constexpr int64_t kHidden = 16;
  constexpr int64_t kRank = 4;
  const Operand x = c.tokens(kHidden);
  const Operand u = c.tokens(kRank);
  const Operand weight = c.fixed(c.sizes.words, kHidden, c.dtype);
  const Operand b = c.fixed(c.sizes.words, kRank, c.dtype);
  const Operand dweight = c.fixed(c.sizes.words, kHidden);
  const Operand db = c.fixed(c.sizes.words, kRank);
  c.run<ops::HeadLoss>({.x = x,
                        .weight = weight,
                        .u = u,
                        .b = b,
                        .labels = c.indices(c.sizes.words),
                        .losses = c.per_token(),
                        .hits = c.per_token(),
                        .dx = x,
                        .dweight = dweight,
                        .du = u,
                        .db = db},
                       {0.25F, 0, softcap});

  const HeadAttrs slice{0.25F, c.sizes.words / 2, softcap};
  const Operand labels = c.indices(2 * c.sizes.words);
  Operand logsumexp = c.per_token();
  logsumexp.values = c.run<ops::HeadStatistics>({.x = x,
                                                 .weight = weight,
                                                 .u = u,
                                                 .b = b,
                                                 .labels = labels,
                                                 .statistics = c.per_token(3)},
                                                slice)
                         .statistics.narrow(1, 0, 1);
  c.run<ops::HeadCombine>({.statistics = c.per_token(9),
                           .logsumexp = logsumexp,
                           .losses = logsumexp,
                           .hits = logsumexp});
  c.run<ops::HeadBackward>({.x = x,
                            .weight = weight,
                            .u = u,
                            .b = b,
                            .labels = labels,
                            .logsumexp = logsumexp,
                            .weights = c.per_token(),
                            .dx = c.per_token(kHidden),
                            .dweight = dweight,
                            .du = c.per_token(kRank),
                            .db = db},
                           slice);
}

inline void head_cases(Checker& c) {
  for (const float softcap : {0.0F, 5.0F}) head_case(c, softcap);
}

inline OpChecks head_checks() {
  return {{{ops::HeadLoss::kName, on_logits, head_narrow},
           {ops::HeadStatistics::kName, on_logits},
           {ops::HeadCombine::kName, head_combine},
           {ops::HeadBackward::kName, on_logits, head_narrow}},
          head_cases};
}

}  // namespace trimtab::checks
