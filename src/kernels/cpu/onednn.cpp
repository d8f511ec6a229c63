#include "kernels/cpu/onednn.h"

#include <ATen/Context.h>
#include <ATen/native/CPUBlas.h>

#include <utility>

namespace trimtab::cpu::onednn {
namespace {

void call(const float* a, const float* panel, std::int64_t depth, float* sums) {
  at::native::cpublas::brgemm(kRows, kCols, 2 * depth, 2 * kStride, kCols, kCols, /*add_C=*/true,
                              reinterpret_cast<const at::BFloat16*>(a),
                              reinterpret_cast<const at::BFloat16*>(panel), sums);
}

}  // namespace

bool uses_amx() { return at::native::cpublas::could_pack(at::kBFloat16); }

bool is_enabled() { return at::globalContext().userEnabledMkldnn(); }

void add_product(const float* a, const float* panel, std::int64_t depth, float* sums) {
  // A thread makes all its kernels at once, so that no later step adds to its memory.
  thread_local bool generated = false;
  if (!std::exchange(generated, true)) {
    std::vector<float> zeros(kMostDepth * kCols);
    std::vector<float> unused(kRows * kCols);
    for (std::int64_t each = kLeastDepth; each <= kMostDepth; each *= 2)
      call(zeros.data(), zeros.data(), each, unused.data());
  }
  call(a, panel, depth, sums);
}

void release() { at::native::cpublas::brgemm_release(); }

}  // namespace trimtab::cpu::onednn
