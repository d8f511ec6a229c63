#include "kernels/cpu/processor.h"

#include <sys/auxv.h>
#include <unistd.h>

#include <algorithm>

namespace trimtab::cpu {

bool has_bf16_dot() {
#ifdef __x86_64__
  return __builtin_cpu_supports("avx512bf16");
#elif defined(__aarch64__)
  constexpr std::uint64_t kBf16 = 1U << 14U;  // HWCAP2_BF16, which glibc names since 2.32
  return (getauxval(AT_HWCAP2) & kBf16) != 0;
#else
  return false;
#endif
}

std::int64_t l2_cache_bytes() {
  static const std::int64_t bytes = std::max<std::int64_t>(sysconf(_SC_LEVEL2_CACHE_SIZE), 0);
  return bytes;
}

}  // namespace trimtab::cpu
