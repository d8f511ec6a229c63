#pragma once

// A warp's product of 16 by 16 numbers with 16 by 8 on the tensor cores, summed in fp32.
//
// A word is two 16-bit numbers that follow each other in the sum. With g = lane / 4 and
// t = lane % 4, a thread holds (PTX ISA, "Matrix Fragments for mma.m16n8k16"):
//   a      word t of rows g and g + 8, then word t + 4 of the same
//   b      words t and t + 4 of column g
//   sums   columns 2t and 2t + 1 of row g, then of row g + 8

#include <array>
#include <type_traits>

#include "kernels/cuda/device.h"

namespace trimtab::cuda::TRIMTAB_PLATFORM {

#ifdef __CUDACC__
template <class T>
__device__ void mma(Floats<4>& sums, const std::array<std::uint32_t, 4>& a, std::uint32_t b0,
                    std::uint32_t b1) {
#define TRIMTAB_MMA(type)                                                               \
  asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                   \
               ".f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"             \
               : "+f"(sums.at[0]), "+f"(sums.at[1]), "+f"(sums.at[2]), "+f"(sums.at[3]) \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
  if constexpr (std::is_same_v<T, __half>) {
    TRIMTAB_MMA("f16");
  } else {
    TRIMTAB_MMA("bf16");
  }
#undef TRIMTAB_MMA
}
#else
using emulation::mma;
#endif

}  // namespace trimtab::cuda::TRIMTAB_PLATFORM
