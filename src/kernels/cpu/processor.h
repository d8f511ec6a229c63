#pragma once

// What the cpu set asks of the processor, beyond the width of its vectors.

#include <cstdint>

namespace trimtab {

/// How the cpu set multiplies two bf16 matrices. All but the first work on pairs of numbers that
/// are neighbours in the sum, in one layout.
enum class Bf16Method : std::uint8_t {
  Widen,    ///< As fp32.
  Emulate,  ///< With fp32 instructions. It is slow, and lets any processor test the layout.
  Dot,      ///< With the dot product of AVX512-BF16, or Arm's.
  Tiles,    ///< With oneDNN's kernels, which use AMX where there is one.
};

namespace cpu {

bool has_bf16_dot();

/// 0 if the system does not say.
std::int64_t l2_cache_bytes();

}  // namespace cpu
}  // namespace trimtab
