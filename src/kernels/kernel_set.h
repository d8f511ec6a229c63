#pragma once

#include <array>
#include <string_view>
#include <utility>
#include <vector>

#include "kernels/call.h"

namespace trimtab {

using Kernel = void (*)(const Call&);

/// An implementation of every arithmetic op.
struct KernelSet {
  std::string_view name;
  std::array<Kernel, kOpKinds> kernels{};
  /// What a fused kernel took the place of. It needs no other workspace, and so no new plan.
  std::array<Kernel, kOpKinds> twins{};

  Kernel& operator[](OpKind kind) { return kernels[static_cast<std::size_t>(kind)]; }
  Kernel operator[](OpKind kind) const { return kernels[static_cast<std::size_t>(kind)]; }

  void fuse(OpKind kind, Kernel kernel) {
    twins[static_cast<std::size_t>(kind)] = std::exchange((*this)[kind], kernel);
  }

  /// Copies between matrices of one shape, rounding if `out` is narrower.
  void convert(const Matrix& in, const Matrix& out) const;
};

KernelSet aten_kernels();

/// The aten set for a program that is planned for a GPU. Cards before sm_80 have no `flash`.
KernelSet aten_gpu_kernels(bool flash);

/// Whether this build holds the cuda set.
bool has_cuda_kernels();

/// The builds of the cpu set that this processor can run, the widest vectors first. ATen does the
/// detection, so ATEN_CPU_CAPABILITY lowers it.
std::vector<KernelSet> cpu_kernel_sets();

/// The set that the target names, for the thread's current card if it names a GPU. The aten set
/// stands in for a cuda set that is not built, or that the card is too old for. Sets the libraries'
/// thread count to the target's.
KernelSet kernels_for(const Target& target);

/// Makes the calling thread run kernels alone, and leave the cores to the compute stream.
void run_kernels_serially();

}  // namespace trimtab
