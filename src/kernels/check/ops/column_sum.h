#pragma once

#include "kernels/check/catalog.h"
#include "ops/kinds/column_sum.h"

namespace trimtab::checks {

inline void column_sum(Formula& f) { f.add_to("total", Terms::rows_of(f.in("in"))); }

inline void column_sum_cases(Checker& c) {
  c.run<ops::ColumnSum>({.in = c.tokens(c.sizes.width), .total = c.fixed(1, c.sizes.width)});
}

inline OpChecks column_sum_checks() {
  return {{{ops::ColumnSum::kName, column_sum}}, column_sum_cases};
}

}  // namespace trimtab::checks
