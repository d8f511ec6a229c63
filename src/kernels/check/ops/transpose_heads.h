#pragma once

#include "kernels/check/catalog.h"
#include "ops/kinds/transpose_heads.h"

namespace trimtab::checks {

inline void transpose_heads(Formula& f) {
  const auto [outer, head_dim] = f.attrs<TransposeHeadsAttrs>();
  f.write("out", Exact::given(f.values("in").unflatten(1, {outer, -1, head_dim}).transpose(1, 2)));
}

inline void transpose_heads_cases(Checker& c) {
  c.run<ops::TransposeHeads>({.in = c.tokens(c.sizes.width), .out = c.tokens(c.sizes.width)},
                             {2, c.sizes.head_dim / 2});
}

inline OpChecks transpose_heads_checks() {
  return {{{ops::TransposeHeads::kName, transpose_heads}}, transpose_heads_cases};
}

}  // namespace trimtab::checks
