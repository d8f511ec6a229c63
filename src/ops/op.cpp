#include "ops/op.h"

#include "core/text.h"
#include "trimtab/error.h"

namespace trimtab {
namespace {

void check_aliasing(const Op& op) {
  const std::vector<FieldSpec>& specs = op.spec->operands;
  for (std::size_t i = 0; i < op.operands.size(); ++i) {
    if (!op.operands[i] || !writes(specs[i].access)) continue;
    for (std::size_t j = 0; j < op.operands.size(); ++j) {
      if (i == j || !op.operands[i].overlaps(op.operands[j])) continue;
      if (specs[j].access == Access::Addend && op.operands[i] == op.operands[j]) continue;
      throw InvalidProgram(cat(specs[i].name, " overlaps ", specs[j].name));
    }
  }
}

}  // namespace

void Op::require_kind(std::string_view name) const {
  if (spec->name != name) throw InvalidProgram(cat("expected ", name, ", got ", spec->name));
}

void check_signature(const Op& op) {
  const OpSpec& spec = *op.spec;
  if (op.operands.size() != spec.operands.size()) {
    throw InvalidProgram(
        cat("expected ", spec.operands.size(), " operands, got ", op.operands.size()));
  }
  for (std::size_t i = 0; i < op.operands.size(); ++i) {
    if (!op.operands[i] && !spec.operands[i].optional) {
      throw InvalidProgram(cat(spec.operands[i].name, " is missing"));
    }
  }
  if (op.cut != 0 && !spec.takes_cut) throw InvalidProgram("it cannot work on a rank's cut");
  spec.check(op);
  if (spec.runner != Runner::Ranks) check_aliasing(op);
}

bool conflict(const Op& a, const Op& b) {
  for (std::size_t i = 0; i < a.operands.size(); ++i) {
    for (std::size_t j = 0; j < b.operands.size(); ++j) {
      if (!a.operands[i] || !a.operands[i].overlaps(b.operands[j])) continue;
      if (writes(a.spec->operands[i].access) || writes(b.spec->operands[j].access)) return true;
    }
  }
  return false;
}

}  // namespace trimtab
