#pragma once

#include <ATen/TensorOperators.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/tensor.h>

#include "kernels/check/catalog.h"
#include "ops/kinds/rope.h"

namespace trimtab::checks {

/// An angle is by definition an fp32 product, as it is in Transformers.
inline void rope_table(Formula& f) {
  const auto& [frequencies, scale, context, long_frequencies, growth] = f.attrs<RopeTableAttrs>();
  const at::Tensor positions = f.values("positions");
  at::Tensor angles = positions.to(at::kFloat) * at::tensor(frequencies);
  if (f.has("lengths")) {
    angles = angles.where(f.values("lengths") <= context,
                          positions.to(at::kFloat) * at::tensor(long_frequencies));
  }
  const at::Tensor wide = angles.to(at::kDouble);
  Exact table = function_of(at::cat({wide.cos(), wide.sin()}, 1)) * scale;
  if (growth != 0)
    table =
        table * (function_of(positions.div(context, "floor").to(at::kDouble).log1p()) * growth + 1);
  f.write("table", table);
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
  c.run<ops::RopeTable>(
      {.positions = c.packed_rows().positions, .table = c.per_token(4), .lengths = c.indices(7)},
      {{1, 0.03F}, 1.2F, /*context=*/3, {0.5F, 0.01F}, /*growth=*/0.1F});
  for (const bool inverse : {false, true})
    c.run<ops::Rope>({.x = x, .table = c.per_token(c.sizes.head_dim)}, {inverse});
  c.run<ops::Rope>({.x = x, .table = c.per_token(c.sizes.head_dim / 4 * 2)},
                   {false, c.sizes.head_dim});
}

inline OpChecks rope_checks() {
  return {{{ops::RopeTable::kName, rope_table}, {ops::Rope::kName, rope}}, rope_cases};
}

}  // namespace trimtab::checks
