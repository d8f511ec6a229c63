#include "runtime/memory_meter.h"

#include <fcntl.h>
#include <malloc.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <cstring>

#include "kernels/gpu.h"
#include "kernels/kernel_set.h"
#include "ops/kinds/matmul.h"
#include "runtime/arena.h"
#include "runtime/gpu_memory.h"
#include "runtime/streams.h"
#include "trimtab/error.h"

namespace trimtab {

Resident resident_memory() {
  char status[16384] = {};
  const int descriptor = open("/proc/self/status", O_RDONLY | O_CLOEXEC);
  const bool readable = descriptor >= 0 && read(descriptor, status, sizeof status - 1) > 0;
  if (descriptor >= 0) close(descriptor);
  const auto bytes = [&](const char* field) -> int64_t {
    const char* line = readable ? std::strstr(status, field) : nullptr;
    return line == nullptr ? 0 : std::strtoll(line + std::strlen(field), nullptr, 10) * 1024;
  };
  const int64_t now = bytes("VmRSS:");
  if (now == 0) throw Error("cannot measure memory: /proc/self/status has no VmRSS");
  // Sandboxes such as gVisor keep no high-water mark; there the readings have to do.
  return {now, std::max(now, bytes("VmHWM:"))};
}

void warm_up(const Target& target) {
  if (target.device == Device::Cuda) {
    prepare_gpu();
    cuda_streams({});  // the first of them makes torch create its whole pool
    gpu::release_cache();
    return;
  }
  const KernelSet kernels = kernels_for(target);
  if (target.kernels != Kernels::Aten) {
    map_memory(int64_t{4096} * 16);  // which starts the threads; the cpu set takes nothing else
    return;
  }
#ifdef __GLIBC__
  // Left alone, glibc raises this threshold as it goes, and then keeps what ATen has freed.
  // NOLINTNEXTLINE(concurrency-mt-unsafe): no other thread is working yet
  mallopt(M_MMAP_THRESHOLD, 256 * 1024);
#endif
  // BLAS sizes its packing buffers by the product, so it is shown the largest that it will get.
  using namespace tile;
  constexpr int64_t kInput = std::max(kGemmM, kGemmN) * kGemmK;
  const auto memory = map_memory((kInput + kGemmM * kGemmN) * size_of(DType::F32));
  const Scratch in{static_cast<float*>(memory.get()), kInput};
  const Matrix out = Scratch{in.data + kInput, kGemmM * kGemmN}.matrix(kGemmM, kGemmN);
  for (const MatmulAttrs attrs : {MatmulAttrs{}, {.transpose_a = true}, {.transpose_b = true}}) {
    const Matrix a = attrs.transpose_a ? in.matrix(kGemmK, kGemmM) : in.matrix(kGemmM, kGemmK);
    const Matrix b = attrs.transpose_b ? in.matrix(kGemmN, kGemmK) : in.matrix(kGemmK, kGemmN);
    kernels.get<ops::Matmul>()({{.a = a, .b = b, .out = out}, {.threads = target.threads}, attrs});
  }
}

void MemoryMeter::record(Phase phase) {
  int64_t& peak = peaks_[index_of(phase)];
  if (device_ == Device::Cuda) {
    peak = std::max(peak, gpu::usage().peak);
    return;
  }
  const Resident resident = resident_memory();
  peak = std::max(peak, resident.peak > mark_ ? resident.peak : resident.now);
  mark_ = resident.peak;
}

}  // namespace trimtab
