#pragma once

#include "kernels/check/catalog.h"
#include "ops/kinds/residual.h"

namespace trimtab::checks {

inline Exact residual_sum(const Formula& f) {
  Terms terms = Terms::of(f.in("x"));
  for (const char* name : {"bias", "addend"}) {
    if (f.has(name)) terms = terms + Terms::of(f.in(name));
  }
  return terms.total();
}

inline void residual(Formula& f) { f.write("x", residual_sum(f)); }

inline void residual_cases(Checker& c) {
  c.run<ops::Residual>({.x = c.tokens(c.sizes.width),
                        .bias = c.fixed(1, c.sizes.width),
                        .addend = c.tokens(c.sizes.width)});
}

inline OpChecks residual_checks() { return {{{ops::Residual::kName, residual}}, residual_cases}; }

}  // namespace trimtab::checks
