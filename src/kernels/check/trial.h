#pragma once

// Runs one op on tensors of the caller's, outside any program.

#include <ATen/core/Tensor.h>

#include <vector>

#include "kernels/check/check.h"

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

/// A set, what it is planned for, and where its operands lie. Tests run a GPU's sets on the CPU.
struct Bench {
  KernelSet set;
  Target target;
  Device memory = target.device;
};

inline constexpr StepScalars kTrialScalars{
    .loss_scale = 0.5F, .gradient_scale = 0.7F, .learning_rate = 0.1, .step = 3};

struct Trial {
  std::vector<at::Tensor> results;  ///< The operands after the op, on the CPU.
  int64_t allocated = 0;            ///< The most that ATen held for the op.
  int64_t declared = 0;             ///< What the workspace allows for that.
  bool margins_intact = true;
};

/// Outputs, scratch and the margins around them start as NaN, so that reading what was not written
/// shows in the result, and writing outside shows in the margins.
Trial run_trial(const Bench& bench, OpKind kind, const std::vector<Operand>& operands,
                const Attrs& attrs);

/// A packed NF4 matrix whose codes, tables and scales are all random.
Operand random_nf4(const Nf4Layout& layout, const std::optional<at::Generator>& random = {});

std::vector<KernelCheck> check_kernels(const Bench& bench, DType dtype, bool thorough);

}  // namespace trimtab
