#pragma once

#include <ATen/ops/zeros.h>

#include "kernels/check/catalog.h"
#include "ops/kinds/heads.h"

namespace trimtab::checks {

inline void add_heads(Formula& f) {
  const auto [heads, channels, from, to] = f.attrs<AddHeadsAttrs>();
  const at::Tensor moves =
      at::zeros({f.values("in").size(1), f.values("out").size(1)}, at::kDouble);
  for (int64_t h = 0; h < heads; ++h) {
    for (int64_t j = 0; j < channels; ++j)
      moves[h * from.head_step + from.first + j * from.step]
           [h * to.head_step + to.first + j * to.step] = 1;
  }
  Terms terms = Terms::of(f.in("in"), Exact::given(moves));
  terms.count = heads;
  f.add_to("out", terms);
}

inline void sinks(Formula& f) {
  const auto by_head = [&](const char* name) {
    return Exact::given(f.values(name).unflatten(1, {f.values("sinks").size(1), -1}));
  };
  const Exact above = by_head("sinks") - by_head("logsumexp");
  if (f.is<ops::Sinks>()) {
    f.write("out", by_head("out") * sigmoid(above * -1));
    f.write("logsumexp", by_head("logsumexp") + softplus(above));
    return;
  }
  const Exact terms = exp(above) * row_sum(by_head("out") * by_head("dout")) * -1;
  f.add_to("dsinks", Terms::rows_of(terms.moved([](const at::Tensor& t) { return t.squeeze(2); })));
}

inline void heads_cases(Checker& c) {
  constexpr int64_t kHeads = 3;
  const Operand x = c.tokens(kHeads * 10);
  c.run<ops::AddHeads>({x, c.tokens(kHeads * 7)}, {kHeads, 4, {10, 1, 2}, {7, 3}});
  c.run<ops::AddHeads>({c.tokens(9), x}, {kHeads, 4, {0, 1, 2}, {10, 2}});
  c.run<ops::AddHeads>({x, c.tokens(9)}, {kHeads, 4, {10, 2}, {0, 1, 2}});
  const Operand of_heads = c.fixed(1, kHeads);
  c.run<ops::Sinks>({of_heads, x, c.per_token(kHeads)});
  c.run<ops::SinksGradient>({of_heads, x, c.per_token(kHeads), c.tokens(kHeads * 10), of_heads});
}

inline OpChecks heads_checks() {
  return {{{ops::AddHeads::kName, add_heads},
           {ops::Sinks::kName, sinks},
           {ops::SinksGradient::kName, sinks}},
          heads_cases};
}

}  // namespace trimtab::checks
