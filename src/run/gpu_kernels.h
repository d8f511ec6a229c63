#pragma once

// Checks a GPU's kernels before a job relies on them.

#include "core/console.h"
#include "kernels/check/check.h"

namespace trimtab {

inline constexpr const char* kNoFusedKernels =
    "this install of trimtab lacks the fused GPU kernels, without which a job is several times "
    "slower; install it again without TRIMTAB_CUDA=OFF";

/// What is wrong with a kernel that failed.
std::string verdict(const KernelCheck& check);

/// The fused kernels that disagree with float64, and so give way to those of the aten set.
/// `check` checks a set, and gives nothing for one that is not built. Throws if no job can run.
std::vector<std::string> unfused_kernels(
    Kernels kernels, const std::function<std::vector<KernelCheck>(Kernels)>& check,
    const std::string& gpu, const Console& console);

}  // namespace trimtab
