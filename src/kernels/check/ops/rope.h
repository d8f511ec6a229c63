#pragma once

#include <ATen/TensorOperators.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/tensor.h>

#include "kernels/check/catalog.h"
#include "ops/kinds/rope.h"

namespace trimtab::checks {

/// An angle is by definition an fp32 product, as it is in Transformers.
inline void rope_table(Formula& f) {
  const auto& [frequencies, scale] = f.attrs<RopeTableAttrs>();
  const at::Tensor angles =
      (f.values("positions").to(at::kFloat) * at::tensor(frequencies)).to(at::kDouble);
  f.write("table", function_of(at::cat({angles.cos(), angles.sin()}, 1)) * scale);
}

inline void rope(Formula& f) {
  const int64_t half = f.values("table").size(1) / 2;
  const int64_t dim = std::max(f.attrs<RopeAttrs>().head_dim, 2 * half);
  const Exact x = Exact::given(f.values("x").unflatten(1, {-1, dim}));
  const at::Tensor table = f.values("table").unsqueeze(1);
  const Exact cos = Exact::given(table.slice(2, 0, half));
  const Exact sin = Exact::given(table.slice(2, half) * (f.attrs<RopeAttrs>().inverse ? -1 : 1));
  const Exact a = x.slice(2, 0, half);
  const Exact b = x.slice(2, half, 2 * half);
  f.write("x", joined({a * cos - b * sin, b * cos + a * sin, x.slice(2, 2 * half, dim)}, 2));
}

inline void rope_cases(Checker& c) {
  const Operand x = c.tokens(c.sizes.width);
  c.run<ops::RopeTable>({.positions = c.indices(100000), .table = c.per_token(6)},
                        {{1, 0.03F, 1e-4F}, 1.2F});
  for (const bool inverse : {false, true})
    c.run<ops::Rope>({.x = x, .table = c.per_token(c.sizes.head_dim)}, {inverse});
  c.run<ops::Rope>({.x = x, .table = c.per_token(c.sizes.head_dim / 4 * 2)},
                   {false, c.sizes.head_dim});
}

inline OpChecks rope_checks() {
  return {{{ops::RopeTable::kName, rope_table}, {ops::Rope::kName, rope}}, rope_cases};
}

}  // namespace trimtab::checks
