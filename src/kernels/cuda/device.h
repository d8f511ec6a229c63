#pragma once

// What the cuda set's kernels are made of: packs of elements, reductions, and launches.
//
// The tests also compile these sources for the host, against stand-ins for CUDA's three headers and
// under another TRIMTAB_PLATFORM. So kernels are launched by a function, never by <<< >>>.

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include <algorithm>
#include <cstdint>
#include <initializer_list>
#include <string>

#include "kernels/kernel_set.h"
#include "ops/kinds/dropout.h"
#include "trimtab/error.h"

namespace trimtab::cuda::TRIMTAB_PLATFORM {

inline constexpr int kWarp = 32;
inline constexpr unsigned kAllLanes = 0xFFFFFFFFU;
inline constexpr int kThreads = 256;
inline constexpr int kVectorBytes = 16;

/// `N` neighbours in a row, which one thread moves at once.
template <class T, int N>
struct alignas(sizeof(T) * N < kVectorBytes ? sizeof(T) * N : kVectorBytes) Pack {
  T at[N];
};

/// The same in registers, where all arithmetic is in fp32.
template <int N>
struct Floats {
  float at[N];

  /// Loops over a pack have a fixed length and are unrolled, which keeps it in registers.
  template <class Element>
  __device__ static Floats of(const Element& element) {
    Floats result;
    for (int n = 0; n < N; ++n) result.at[n] = element(n);
    return result;
  }

  __device__ float operator[](int n) const { return at[n]; }
  __device__ Floats operator+(const Floats& b) const {
    return of([&](int n) { return at[n] + b[n]; });
  }
  __device__ Floats operator-(const Floats& b) const {
    return of([&](int n) { return at[n] - b[n]; });
  }
  __device__ Floats operator-(float b) const {
    return of([&](int n) { return at[n] - b; });
  }
  __device__ Floats operator*(const Floats& b) const {
    return of([&](int n) { return at[n] * b[n]; });
  }
  __device__ Floats operator*(float b) const {
    return of([&](int n) { return at[n] * b; });
  }
  [[nodiscard]] __device__ float sum() const {
    float total = at[0];
    for (int n = 1; n < N; ++n) total += at[n];
    return total;
  }
};

__device__ inline bool given(const Matrix& matrix) { return matrix.data != nullptr; }

template <class T>
__device__ T& element(const Matrix& matrix, int64_t i, int64_t j = 0) {
  return static_cast<T*>(matrix.data)[i * matrix.stride + j];
}

template <class T, int N>
__device__ Floats<N> load(const Matrix& matrix, int64_t i, int64_t j) {
  const Pack<T, N> pack = *reinterpret_cast<const Pack<T, N>*>(&element<T>(matrix, i, j));
  return Floats<N>::of([&](int n) { return static_cast<float>(pack.at[n]); });
}

/// Returns the values as they were rounded.
template <class T, int N>
__device__ Floats<N> store(const Matrix& matrix, int64_t i, int64_t j, const Floats<N>& values) {
  Pack<T, N> pack;
  for (int n = 0; n < N; ++n) pack.at[n] = static_cast<T>(values[n]);
  *reinterpret_cast<Pack<T, N>*>(&element<T>(matrix, i, j)) = pack;
  return Floats<N>::of([&](int n) { return static_cast<float>(pack.at[n]); });
}

/// Combines the values of a block's threads, in a fixed order, and gives each the result.
template <class T, class Combine>
__device__ T reduce_block(T value, const Combine& combine) {
  __shared__ T of_warps[kWarp];
  for (int lanes = kWarp / 2; lanes > 0; lanes /= 2)
    value = combine(value, __shfl_xor_sync(kAllLanes, value, lanes));
  __syncthreads();  // an earlier reduction may still be read
  if (threadIdx.x % kWarp == 0) of_warps[threadIdx.x / kWarp] = value;
  __syncthreads();
  value = of_warps[0];
  for (unsigned warp = 1; warp < blockDim.x / kWarp; ++warp) value = combine(value, of_warps[warp]);
  return value;
}

template <class T>
__device__ T sum_block(T value) {
  return reduce_block(value, [](T a, T b) { return a + b; });
}

struct Grid {
  int64_t across;
  int64_t down;
  int64_t threads;
};

/// Whole warps, and no more of them than have a pack.
inline int64_t threads_for(int64_t packs, int64_t most = kThreads) {
  return std::clamp<int64_t>(round_up(packs, kWarp), kWarp, most);
}

/// A thread for each pack; see `for_own_packs`.
inline Grid thread_per_pack(int64_t rows, int64_t packs) {
  return {ceil_div(packs, kThreads), std::min<int64_t>(rows, 65535), threads_for(packs)};
}

template <int N>
__device__ int64_t own_column() {
  return (static_cast<int64_t>(blockIdx.x) * blockDim.x + threadIdx.x) * N;
}

template <int N, class Body>
__device__ void for_own_packs(int64_t rows, int64_t cols, const Body& body) {
  const int64_t j = own_column<N>();
  if (j >= cols) return;
  for (int64_t i = blockIdx.y; i < rows; i += gridDim.y) body(i, j);
}

/// A block for each row, which is `blockIdx.x`; see `for_row_packs`.
inline Grid block_per_row(int64_t rows, int64_t packs, int64_t most_threads = kThreads) {
  return {rows, 1, threads_for(packs, most_threads)};
}

template <int N, class Body>
__device__ void for_row_packs(int64_t cols, const Body& body) {
  for (int64_t j = threadIdx.x * N; j < cols; j += blockDim.x * N) body(j);
}

template <class... Parameters, class... Arguments>
void launch(void (*kernel)(Parameters...), const Grid& grid, void* stream,
            const Arguments&... arguments) {
  if (grid.across == 0 || grid.down == 0) return;
  cudaLaunchConfig_t config{};
  config.gridDim = {static_cast<unsigned>(grid.across), static_cast<unsigned>(grid.down), 1};
  config.blockDim = {static_cast<unsigned>(grid.threads), 1, 1};
  config.stream = static_cast<cudaStream_t>(stream);
  const cudaError_t status = cudaLaunchKernelEx(&config, kernel, arguments...);
  if (status != cudaSuccess)
    throw Error(std::string("a CUDA kernel failed to launch: ") + cudaGetErrorString(status));
}

template <class Body>
void with_type(DType dtype, const Body& body) {
  if (dtype == DType::BF16) {
    body(__nv_bfloat16{});
  } else if (dtype == DType::F16) {
    body(__half{});
  } else {
    body(float{});
  }
}

/// Calls `body` with a pack of `T` that is as wide as a vector load, if runs of `cols` elements in
/// the rows of all these matrices consist of aligned ones; else with a pack of one.
template <class T, class Body>
void with_width(int64_t cols, std::initializer_list<Matrix> matrices, const Body& body) {
  constexpr int kWide = kVectorBytes / sizeof(T);
  const auto aligned = [](const Matrix& matrix) {
    return reinterpret_cast<std::uintptr_t>(matrix.data) % kVectorBytes == 0 &&
           (matrix.rows <= 1 || matrix.stride * size_of(matrix.dtype) % kVectorBytes == 0);
  };
  if (cols % kWide == 0 && std::ranges::all_of(matrices, aligned)) {
    body(Pack<T, kWide>{});
  } else {
    body(Pack<T, 1>{});
  }
}

/// The same for the dtype of the first matrix.
template <class Body>
void with_pack(int64_t cols, std::initializer_list<Matrix> matrices, const Body& body) {
  with_type(matrices.begin()->dtype, [&]<class T>(T) { with_width<T>(cols, matrices, body); });
}

/// What a norm makes of its input before the weight: (x - mean) rstd, with an rstd for each head.
/// The means are optional.
struct Normed {
  Matrix x;
  Matrix rstd;
  Matrix means;
};

/// total += the sum over the rows of `in`, times `factor` if it is given. If `total` is as wide as
/// a head, the heads are summed too.
void add_column_sums(void* stream, const ops::Blocks<Scratch>& room, const Matrix& in,
                     const Normed& factor, const Matrix& total);

void apply_dropout(const CallOf<ops::Dropout>& call);

void fuse_expert_kernels(KernelSet& set);
void fuse_lora_kernels(KernelSet& set);
void fuse_dequantize_kernel(KernelSet& set);
void fuse_norm_kernels(KernelSet& set);
void fuse_layer_kernels(KernelSet& set);
void fuse_head_kernels(KernelSet& set);

}  // namespace trimtab::cuda::TRIMTAB_PLATFORM
