#pragma once

#include "kernels/check/catalog.h"
#include "ops/kinds/add.h"

namespace trimtab::checks {

inline void add(Formula& f) { f.add_to("total", Terms::of(f.in("in"))); }

inline void add_cases(Checker& c) {
  c.run<ops::Add>({.in = c.flat(), .total = c.flat()});
  c.run<ops::Accumulate>({.in = c.tokens(c.sizes.width), .total = c.per_token(c.sizes.width)});
}

inline OpChecks add_checks() {
  return {{{ops::Add::kName, add}, {ops::Accumulate::kName, add}}, add_cases};
}

}  // namespace trimtab::checks
