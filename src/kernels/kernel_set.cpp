#include "kernels/kernel_set.h"

#include <ATen/Parallel.h>
#include <ATen/Version.h>
#include <omp.h>

#include "core/text.h"
#include "trimtab/error.h"

namespace trimtab {

// One for each build of cpu/isa/.
namespace cpu::baseline {
KernelSet kernel_set();
}
#ifdef __x86_64__
namespace cpu::avx2 {
KernelSet kernel_set();
}
namespace cpu::avx512 {
KernelSet kernel_set();
}
#endif

void reject_scratch(int64_t needed, int64_t planned) {
  throw InvalidProgram(
      cat("a kernel needs ", needed, " floats of scratch, but its op declares ", planned));
}

void KernelSet::convert(const Matrix& in, const Matrix& out) const {
  (*this)[OpKind::Convert]({Op{OpKind::Convert, {}}, {}, 1, {in, out}});
}

std::vector<KernelSet> cpu_kernel_sets() {
  std::vector<KernelSet> sets;
#ifdef __x86_64__
  const std::string capability = at::get_cpu_capability();
  if (capability == "AVX512") sets.push_back(cpu::avx512::kernel_set());
  if (capability == "AVX512" || capability == "AVX2") sets.push_back(cpu::avx2::kernel_set());
#endif
  sets.push_back(cpu::baseline::kernel_set());
  return sets;
}

KernelSet kernels_for(const Target& target) {
  if (target.device != Device::Cpu)
    throw InputError("this version trains on the CPU only; set device to cpu");
  at::set_num_threads(target.threads);
  return target.kernels == Kernels::Aten ? aten_kernels() : cpu_kernel_sets().front();
}

void run_kernels_serially() {
  at::get_num_threads();  // ATen sets a thread's count on first use, and would undo the next line
  omp_set_num_threads(1);
}

}  // namespace trimtab
