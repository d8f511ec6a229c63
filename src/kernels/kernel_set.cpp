#include "kernels/kernel_set.h"

#include <ATen/Parallel.h>
#include <ATen/Version.h>
#include <omp.h>

#include <utility>

#include "core/text.h"
#include "kernels/cpu/onednn.h"
#include "kernels/gpu.h"
#include "ops/kinds/convert.h"
#include "ops/kinds/zero.h"
#include "trimtab/error.h"

namespace trimtab {

// One for each build of cpu/isa/.
namespace cpu::baseline {
KernelSet kernel_set(Bf16Method method);
}
#ifdef __x86_64__
namespace cpu::avx2 {
KernelSet kernel_set(Bf16Method method);
}
namespace cpu::avx512 {
KernelSet kernel_set(Bf16Method method);
}
#endif

namespace cuda::gpu {
void fuse_kernels(KernelSet& set);
}

void KernelSet::put(const Kernel& kernel) {
  std::erase_if(kernels_, [&](const Kernel& other) { return other.op == kernel.op; });
  kernels_.push_back(kernel);
}

bool KernelSet::unfuse(std::string_view op) {
  const auto kernel = std::ranges::find(kernels_, op, &Kernel::op);
  if (kernel == kernels_.end() || kernel->fallback == nullptr) return false;
  kernel->function = std::exchange(kernel->fallback, nullptr);
  return true;
}

bool KernelSet::has(std::string_view op) const {
  return std::ranges::find(kernels_, op, &Kernel::op) != kernels_.end();
}

const KernelSet::Kernel& KernelSet::of(std::string_view op) const {
  const auto kernel = std::ranges::find(kernels_, op, &Kernel::op);
  if (kernel == kernels_.end()) throw InvalidProgram(cat("the set ", name, " has no ", op));
  return *kernel;
}

void KernelSet::run(const Call& call) const {
  const Kernel& kernel = of(call.op.spec->name);
  kernel.dispatch(kernel.function, call);
}

void KernelSet::convert(const Matrix& in, const Matrix& out) const {
  get<ops::Convert>()({{.in = in, .out = out}, {}, {}});
}

void KernelSet::zero(const Matrix& out) const { get<ops::Zero>()({{.out = out}, {}, {}}); }

std::vector<KernelSet> cpu_kernel_sets() {
  using enum Bf16Method;
  std::vector<KernelSet (*)(Bf16Method)> builds;
  std::vector<Bf16Method> methods{Widen, Emulate};
#ifdef __x86_64__
  const std::string capability = at::get_cpu_capability();
  if (capability == "AVX512") {
    builds.push_back(cpu::avx512::kernel_set);
    if (cpu::onednn::uses_amx()) {
      methods = {Tiles, Dot, Widen, Emulate};
    } else if (cpu::has_bf16_dot()) {
      methods = {Dot, Tiles, Widen, Emulate};
    }
  }
  if (capability == "AVX512" || capability == "AVX2") builds.push_back(cpu::avx2::kernel_set);
#else
  if (cpu::has_bf16_dot()) methods = {Dot, Widen, Emulate};
#endif
  builds.push_back(cpu::baseline::kernel_set);
  std::vector<KernelSet> sets;
  for (const auto build : builds) {
    for (const Bf16Method method : std::exchange(methods, {Widen})) sets.push_back(build(method));
  }
  return sets;
}

bool has_cuda_kernels() { return TRIMTAB_CUDA != 0; }

KernelSet kernels_for(const Target& target) {
  const bool on_cpu = target.device == Device::Cpu;
  if (target.kernels == (on_cpu ? Kernels::Cuda : Kernels::Cpu)) {
    throw InputError(cat("the ", on_cpu ? "cuda" : "cpu", " kernels do not run on the device ",
                         on_cpu ? "cpu" : "cuda", "; choose another set, such as aten"));
  }
  at::set_num_threads(target.threads);
  if (on_cpu) return target.kernels == Kernels::Aten ? aten_kernels() : cpu_kernel_sets().front();

  prepare_gpu();
  const bool ampere = compute_capability() >= 80;
  KernelSet set = aten_gpu_kernels(/*flash=*/ampere);
#if TRIMTAB_CUDA
  if (ampere && target.kernels == Kernels::Cuda) cuda::gpu::fuse_kernels(set);
#endif
  return set;
}

void run_kernels_serially() {
  at::get_num_threads();  // ATen sets a thread's count on first use, and would undo the next line
  omp_set_num_threads(1);
}

}  // namespace trimtab
