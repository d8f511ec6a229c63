#include "run/gpu_kernels.h"

#include <algorithm>
#include <iomanip>

#include "core/text.h"
#include "runtime/library_errors.h"
#include "trimtab/error.h"

namespace trimtab {
namespace {

bool is_wrong_build(const std::string& problem) {
  return std::ranges::any_of(
      std::array{"driver version is insufficient", "no kernel image", "unsupported toolchain"},
      [&](const char* words) { return problem.find(words) != std::string::npos; });
}

std::vector<KernelCheck> failures(std::vector<KernelCheck> checks) {
  for (const KernelCheck& check : checks) refuse_full_gpu(check.problem);
  std::erase_if(checks, std::mem_fn(&KernelCheck::passed));
  return checks;
}

}  // namespace

std::string verdict(const KernelCheck& check) {
  if (!check.problem.empty()) return check.problem;
  return cat(std::scientific, std::setprecision(1), "it is off by ", check.error, ", where ",
             check.tolerance, " is allowed");
}

std::vector<std::string> unfused_kernels(
    Kernels kernels, const std::function<std::vector<KernelCheck>(Kernels)>& check,
    const std::string& gpu, const Console& console) {
  const std::vector<KernelCheck> all = check(kernels);
  if (all.empty()) throw InputError(cat(kNoFusedKernels, ", or give --kernels aten"));
  const std::vector<KernelCheck> failed = failures(all);
  if (failed.empty()) return {};
  for (const KernelCheck& one : failed) {
    if (kernels != Kernels::Cuda || !is_wrong_build(one.problem)) continue;
    throw InputError(cat("the fused kernels of this install cannot run on the ", gpu, " (",
                         one.problem,
                         "); install trimtab again with CUDACXX naming an nvcc that this driver "
                         "supports and CUDAARCHS this GPU, or give the slower --kernels aten"));
  }
  const std::vector<KernelCheck> of_aten = failures(check(Kernels::Aten));
  std::vector<std::string> names;
  for (const KernelCheck& one : failed) {
    const auto plain = std::ranges::find(of_aten, one.name, &KernelCheck::name);
    if (plain != of_aten.end()) {
      throw Error(cat(one.name, " fails its check on the ", gpu, ": ", verdict(*plain),
                      ". `trimtab doctor` tells more; until that is mended, set device to cpu"));
    }
    console(Severity::Warning, cat("the fused ", one.name, " fails its check on the ", gpu,
                                   ", so the slower aten kernel runs instead: ", verdict(one)));
    names.emplace_back(one.name);
  }
  return names;
}

}  // namespace trimtab
