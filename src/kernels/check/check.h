#pragma once

// Checks kernels, on the device that they are to run on, against float64 on the CPU.

#include <string>
#include <vector>

#include "kernels/kernel_set.h"

namespace trimtab {

/// The worst of a kernel's results.
struct KernelCheck {
  std::string_view name;  ///< Of its op.
  double error = 0;       ///< The distance from the exact result, relative to its size.
  double tolerance = 0;   ///< What rounding can explain of that.
  std::string problem;    ///< An exception, a write outside an operand, or undeclared memory.

  [[nodiscard]] bool passed() const { return problem.empty() && error <= tolerance; }
};

/// One check for each kernel, in the order of the catalog, with activations in `dtype`. A GPU's
/// run on ATen's current stream, and reset its peak statistics. `thorough` adds sizes like a
/// model's to the small aligned and ragged ones. No other thread may use ATen meanwhile.
std::vector<KernelCheck> check_kernels(const KernelSet& set, const Target& target, DType dtype,
                                       bool thorough);

/// Gives each fused kernel that failed its aten fallback, and returns the names of those.
std::vector<std::string_view> replace_failed_kernels(KernelSet& set,
                                                     const std::vector<KernelCheck>& checks);

}  // namespace trimtab
