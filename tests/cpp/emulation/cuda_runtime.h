#pragma once

// As much of CUDA as the kernels use, for the host. Blocks run one after another, and their threads
// are fibers. A launch fails if a barrier, shuffle or ballot is not reached by all the threads that
// it waits for, or, in code built with -fsanitize=alignment, on a misaligned access.

#include <array>
#include <bit>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <functional>

// NOLINTBEGIN(bugprone-reserved-identifier): CUDA's names

#define __global__
#define __device__
#define __grid_constant__
#define __launch_bounds__(...)
#define __shared__ static

struct dim3 {
  unsigned x = 1;
  unsigned y = 1;
  unsigned z = 1;
};

inline dim3 threadIdx;
inline dim3 blockIdx;
inline dim3 blockDim;
inline dim3 gridDim;

using cudaStream_t = struct CUstream_st*;
using cudaError_t = const char*;
inline constexpr cudaError_t cudaSuccess = nullptr;
inline const char* cudaGetErrorString(cudaError_t error) { return error; }

struct cudaLaunchConfig_t {
  dim3 gridDim;
  dim3 blockDim;
  cudaStream_t stream;
};

namespace trimtab::emulation {

using WarpValues = std::array<std::uint64_t, 32>;

cudaError_t run_grid(const cudaLaunchConfig_t& config, const std::function<void()>& thread);

/// Waits until the block's threads are all at this line.
void meet_block(int line);

/// The same for a warp, whose threads each bring a value.
const WarpValues& meet_warp(unsigned mask, std::uint64_t value, int line);

/// mma.m16n8k16. Each thread finds the operands of its sums in the lanes that hold them.
template <class T>
void mma(auto& sums, const std::array<std::uint32_t, 4>& a, std::uint32_t b0, std::uint32_t b1,
         int line = __builtin_LINE()) {
  const auto of_lanes = [line](std::uint64_t first, std::uint64_t second) {
    return std::bit_cast<std::array<std::array<T, 4>, 32>>(
        meet_warp(~0U, first | second << 32U, line));
  };
  const std::array rows{of_lanes(a[0], a[2]), of_lanes(a[1], a[3])};
  const auto cols = of_lanes(b0, b1);
  const unsigned lane = threadIdx.x % 32;
  for (unsigned n = 0; n < 4; ++n) {
    for (unsigned k = 0; k < 16; ++k) {
      const unsigned holder = k % 8 / 2;
      const unsigned place = k / 8 * 2 + k % 2;
      sums.at[n] += static_cast<float>(rows[n / 2][lane / 4 * 4 + holder][place]) *
                    static_cast<float>(cols[(lane % 4 * 2 + n % 2) * 4 + holder][place]);
    }
  }
}

}  // namespace trimtab::emulation

template <class... Parameters, class... Arguments>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, void (*kernel)(Parameters...),
                               const Arguments&... arguments) {
  return trimtab::emulation::run_grid(*config, [&] { kernel(arguments...); });
}

inline void __syncthreads(int line = __builtin_LINE()) { trimtab::emulation::meet_block(line); }

template <class T>
T __shfl_xor_sync(unsigned mask, T value, int lanes, int line = __builtin_LINE()) {
  std::uint64_t bits = 0;
  std::memcpy(&bits, &value, sizeof(T));
  const auto& values = trimtab::emulation::meet_warp(mask, bits, line);
  std::memcpy(&value, &values[(threadIdx.x % 32) ^ static_cast<unsigned>(lanes)], sizeof(T));
  return value;
}

inline unsigned __ballot_sync(unsigned mask, bool vote, int line = __builtin_LINE()) {
  const auto& votes = trimtab::emulation::meet_warp(mask, vote ? 1 : 0, line);
  unsigned lanes = 0;
  for (unsigned lane = 0; lane < 32; ++lane) lanes |= static_cast<unsigned>(votes[lane]) << lane;
  return lanes;
}

inline float __fmul_rn(float a, float b) {
  const volatile float product = a * b;
  return product;
}

inline int __ffs(int bits) { return __builtin_ffs(bits); }

// NOLINTEND(bugprone-reserved-identifier)
