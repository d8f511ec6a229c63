#pragma once

// Runs one op on tensors of the caller's, outside any program.

#include <ATen/core/Tensor.h>

#include <vector>

#include "kernels/check/check.h"
#include "ops/packed.h"

namespace trimtab {

/// A matrix on the CPU, or by default an operand that is left out.
struct Operand {
  at::Tensor values;
  DType dtype = DType::F32;
  Symbol symbol = Symbol::None;
  int64_t margin = 0;     ///< Elements between its rows.
  int64_t offset = 0;     ///< Elements between an aligned address and its start.
  int64_t capacity = 0;   ///< The rows that are planned for, if more than it has.
  bool in_place = false;  ///< An addend that is the op's output.
};

inline Operand in_place(Operand addend) {
  addend.in_place = true;
  return addend;
}

/// An op of any kind on such matrices.
struct Example {
  const OpSpec* spec;
  std::vector<Operand> operands;  ///< In the order of the spec's.
  std::any attrs;

  /// Of the operand with that name; past the last if the op has no such.
  [[nodiscard]] std::size_t index_of(std::string_view name) const {
    return static_cast<std::size_t>(std::ranges::find(spec->operands, name, &FieldSpec::name) -
                                    spec->operands.begin());
  }
  [[nodiscard]] const Operand& operator[](std::string_view name) const {
    return operands.at(index_of(name));
  }
};

template <class Kind>
Example example_of(const OperandsOf<Kind, Operand>& operands, AttrsOf<Kind> attrs = {}) {
  return {&spec_of<Kind>(), to_list(operands), std::move(attrs)};
}

/// The operands after an op, by name.
template <class Kind>
using ResultsOf = OperandsOf<Kind, at::Tensor>;

/// A set, what it is planned for, and where its operands lie. Tests run a GPU's sets on the CPU.
struct Bench {
  KernelSet set;
  Target target;
  Device memory = target.device;
};

inline constexpr StepScalars kTrialScalars{
    .loss_scale = 0.5F, .gradient_scale = 0.7F, .learning_rate = 0.1, .step = 3, .row_scale = 0.3F};

struct Trial {
  std::vector<at::Tensor> results;  ///< The operands after the op, on the CPU.
  int64_t allocated = 0;            ///< The most that ATen held for the op.
  int64_t declared = 0;             ///< What the workspace allows for that.
  bool margins_intact = true;
};

/// Outputs, scratch and the margins around them start as NaN, so that reading what was not written
/// shows in the result, and writing outside shows in the margins.
Trial run_trial(const Bench& bench, const Example& example);

/// A packed matrix whose codes, tables and scales are all random.
Operand random_packed(const PackedLayout& layout, const std::optional<at::Generator>& random = {});

std::vector<KernelCheck> check_kernels(const Bench& bench, DType dtype, bool thorough);

}  // namespace trimtab
