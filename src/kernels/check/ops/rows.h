#pragma once

#include <ATen/TensorOperators.h>

#include "kernels/check/catalog.h"
#include "ops/kinds/rows.h"

namespace trimtab::checks {

inline void indexed_rows(Formula& f) {
  const auto [first, skipped] = f.attrs<TableAttrs>();
  const at::Tensor picks =
      f.values("index") == index_range(first, first + f.values("table").size(0));
  if (f.is<ops::GatherRows>()) {
    f.write("out", f.with_addend(Exact::given(picks.to(at::kDouble).mm(f.in("table").value))));
  } else {
    f.add_to("table",
             Terms::of(Exact::given((picks & (f.values("index") != skipped)).t()), f.in("in")));
  }
}

inline void rows_cases(Checker& c) {
  const Operand x = c.tokens(c.sizes.width);
  c.run<ops::GatherRows>({.table = c.fixed(7, c.sizes.width, c.dtype),
                          .index = c.indices(11),
                          .out = x,
                          .addend = in_place(x)},
                         {.first_index = 2});
  c.run<ops::ScatterAddRows>({.table = c.fixed(7, c.sizes.width), .index = c.indices(11), .in = x},
                             {.first_index = 2, .skipped_index = 3});
}

inline OpChecks rows_checks() {
  return {{{ops::GatherRows::kName, indexed_rows}, {ops::ScatterAddRows::kName, indexed_rows}},
          rows_cases};
}

}  // namespace trimtab::checks
