#pragma once

#include "kernels/check/catalog.h"
#include "ops/kinds/zero.h"

namespace trimtab::checks {

inline void zero(Formula& f) {
  f.write("out", Exact::given(f.values("out").new_zeros(f.values("out").sizes())));
}

inline void zero_cases(Checker& c) { c.run<ops::Zero>({.out = c.tokens(c.sizes.width)}); }

inline OpChecks zero_checks() { return {{{ops::Zero::kName, zero}}, zero_cases}; }

}  // namespace trimtab::checks
