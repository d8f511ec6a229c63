#pragma once

#include "kernels/check/catalog.h"
#include "ops/kinds/convert.h"

namespace trimtab::checks {

inline void convert(Formula& f) { f.write("out", f.in("in")); }

inline void convert_cases(Checker& c) {
  c.run<ops::Convert>({.in = c.per_token(c.sizes.width), .out = c.tokens(c.sizes.width)});
}

inline OpChecks convert_checks() { return {{{ops::Convert::kName, convert}}, convert_cases}; }

}  // namespace trimtab::checks
