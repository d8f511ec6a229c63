#pragma once

#include <array>
#include <string_view>
#include <vector>

#include "kernels/call.h"

namespace trimtab {

using Kernel = void (*)(const Call&);

/// An implementation of every arithmetic op.
struct KernelSet {
  std::string_view name;
  std::array<Kernel, kOpKinds> kernels{};

  Kernel& operator[](OpKind kind) { return kernels[static_cast<std::size_t>(kind)]; }
  Kernel operator[](OpKind kind) const { return kernels[static_cast<std::size_t>(kind)]; }

  /// Copies between matrices of one shape, rounding if `out` is narrower.
  void convert(const Matrix& in, const Matrix& out) const;
};

KernelSet aten_kernels();

/// The builds of the cpu set that this processor can run, the widest vectors first. ATen does the
/// detection, so ATEN_CPU_CAPABILITY lowers it.
std::vector<KernelSet> cpu_kernel_sets();

/// The set that the target names. Sets the libraries' thread count to the target's.
KernelSet kernels_for(const Target& target);

/// Makes the calling thread run kernels alone, and leave the cores to the compute stream.
void run_kernels_serially();

}  // namespace trimtab
