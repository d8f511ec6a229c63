#pragma once

#include "kernels/check/checker.h"
#include "kernels/check/formula.h"

namespace trimtab {

struct OpFormula {
  std::string_view op;
  void (*work_out)(Formula&);
  DType (*narrow)(const Example&) = nullptr;  ///< See Reference::narrow_dtype.
};

/// A file of check/ops: what its ops mean, and the cases that each set is tried on.
struct OpChecks {
  std::vector<OpFormula> formulas;
  void (*cases)(Checker&);
};

const std::vector<OpChecks>& catalog();

/// Throws InvalidProgram if the op has none.
const OpFormula& formula_of(std::string_view op);

}  // namespace trimtab
