#pragma once

#include <ATen/TensorOperators.h>

#include "kernels/check/catalog.h"
#include "ops/kinds/sum.h"

namespace trimtab::checks {

/// It is given whole gradients, so its error must not grow with their size.
inline void sum(Formula& f) {
  const Exact x = Exact::given(f.values("in").flatten());
  const Exact added = row_sum(f.attrs<SumAttrs>().squares ? x * x : x, /*run=*/512);
  f.write("total", {added.value + f.values("total"), added.variance});
}

inline void sum_cases(Checker& c) {
  const Operand positive{c.flat().values.abs()};
  for (const bool squares : {false, true})
    c.run<ops::Sum>({.in = positive, .total = c.fixed(1, 1, DType::F64)}, {squares});
}

inline OpChecks sum_checks() { return {{{ops::Sum::kName, sum}}, sum_cases}; }

}  // namespace trimtab::checks
