// The first half of an adapter with its dropout, in one pass over x each way.
//
// Threads load 16 bytes of a row straight into the tensor cores' operands. That puts the channels
// in an order of its own, which changes no sum as long as both operands share it.

#include <numeric>

#include "core/random.h"
#include "kernels/cuda/mma.h"
#include "kernels/lora.h"

namespace trimtab::cuda::TRIMTAB_PLATFORM {
namespace {

using std::uint32_t;

/// Eight neighbours in a row.
using Words = Pack<uint32_t, 4>;
constexpr int kPack = 8;
constexpr int kTokens = 16;     ///< Of a warp at a time.
constexpr int kChannels = 64;   ///< Of a block in the backward.
constexpr int kMostRank = 64;   ///< Beyond it, the sums do not fit the registers.
constexpr int kDownWarps = 16;  ///< A block has few tokens, and needs many loads in flight.
constexpr int kBackWarps = 4;

/// Zeros outside the matrix.
__device__ Words load_words(const Matrix& matrix, int64_t i, int64_t j) {
  if (i >= matrix.rows || j >= matrix.cols) return {};
  return *reinterpret_cast<const Words*>(&element<std::uint16_t>(matrix, i, j));
}

template <class Number>
__device__ uint32_t bits_at(const Matrix& matrix, int64_t i, int64_t j) {
  if (i >= matrix.rows || j >= matrix.cols) return 0;
  return *reinterpret_cast<const Number*>(&element<std::uint16_t>(matrix, i, j));
}

/// A bit for each of a token's eight channels from j, set if dropout keeps it.
__device__ uint32_t kept_channels(const Matrix& keys, const DropoutAttrs& attrs, int64_t i,
                                  int64_t j) {
  if (i >= keys.rows) return 0;
  const uint32_t low = element<uint32_t>(keys, i, 0);
  const uint32_t high = element<uint32_t>(keys, i, 1);
  const uint32_t channel = attrs.first_channel + static_cast<uint32_t>(j);
  const std::int32_t threshold = dropout::threshold(attrs.probability);
  uint32_t kept = 0;
  for (uint32_t n = 0; n < kPack; ++n)
    kept |= dropout::draw(low, high, channel + n) >= threshold ? 1U << n : 0;
  return kept;
}

/// Only clears what is dropped. The sums are scaled in fp32.
__device__ Words masked(Words words, uint32_t kept) {
  for (uint32_t n = 0; n < 4; ++n) {
    words.at[n] &= ((kept >> (2 * n) & 1U) != 0 ? 0xFFFFU : 0) |
                   ((kept >> (2 * n + 1) & 1U) != 0 ? 0xFFFF0000U : 0);
  }
  return words;
}

/// Adds up a tile of the block's warps in their order, and gives `take` each sum with its place.
template <int kWarps, class Take>
__device__ void sum_warps(const Floats<4>& tile, const Take& take) {
  __shared__ float of_warps[kWarps][4 * kWarp];
  __syncthreads();  // an earlier tile may still be read
  for (int n = 0; n < 4; ++n)
    of_warps[threadIdx.x / kWarp][n * kWarp + threadIdx.x % kWarp] = tile[n];
  __syncthreads();
  if (threadIdx.x >= 4 * kWarp) return;
  float total = 0;
  for (int warp = 0; warp < kWarps; ++warp) total += of_warps[warp][threadIdx.x];
  const int n = static_cast<int>(threadIdx.x) / kWarp;
  const int lane = static_cast<int>(threadIdx.x) % kWarp;
  take(lane / 4 + n / 2 * 8, lane % 4 * 2 + n % 2, total);
}

/// A block takes 16 tokens, and its warps divide the channels.
template <class T, int kRank>
__global__ void __launch_bounds__(kDownWarps* kWarp, 1)
    down_kernel(Matrix x, Matrix keys, Matrix a, Matrix out, DropoutAttrs attrs) {
  const int g = static_cast<int>(threadIdx.x) % kWarp / 4;
  const int t = static_cast<int>(threadIdx.x) % 4;
  const int64_t first = int64_t{blockIdx.x} * kTokens;
  Floats<4> sums[kRank / 8] = {};
  for (int64_t start = int64_t{threadIdx.x / kWarp} * 4 * kPack; start < x.cols;
       start += int64_t{kDownWarps} * 4 * kPack) {
    const int64_t j = start + int64_t{t} * kPack;
    const auto dropped = [&](int64_t i) {
      return masked(load_words(x, i, j), kept_channels(keys, attrs, i, j));
    };
    const Words upper = dropped(first + g);
    const Words lower = dropped(first + g + 8);
#pragma unroll
    for (int tile = 0; tile < kRank / 8; ++tile) {
      const Words w = load_words(a, tile * 8 + g, j);
      mma<T>(sums[tile], {{upper.at[0], lower.at[0], upper.at[1], lower.at[1]}}, w.at[0], w.at[1]);
      mma<T>(sums[tile], {{upper.at[2], lower.at[2], upper.at[3], lower.at[3]}}, w.at[2], w.at[3]);
    }
  }
#pragma unroll
  for (int tile = 0; tile < kRank / 8; ++tile) {
    sum_warps<kDownWarps>(sums[tile], [&](int row, int col, float total) {
      if (first + row < out.rows && tile * 8 + col < out.cols)
        element<T>(out, first + row, tile * 8 + col) =
            static_cast<T>(total / (1 - attrs.probability));
    });
  }
}

/// Of 16 rows, the four that a thread holds when they are summed over.
__device__ int held_row(int n) { return static_cast<int>(threadIdx.x) % 4 * 2 + n % 2 + n / 2 * 8; }

/// Those rows as the left operand, transposed: its rows g and g + 8 are a word's two channels.
__device__ std::array<uint32_t, 4> transposed(const Words (&rows)[4], int word) {
  const auto firsts = [&](int n) {
    return (rows[n].at[word] & 0xFFFFU) | rows[n + 1].at[word] << 16U;
  };
  const auto seconds = [&](int n) {
    return rows[n].at[word] >> 16U | (rows[n + 1].at[word] & 0xFFFF0000U);
  };
  return {{firsts(0), seconds(0), firsts(2), seconds(2)}};
}

/// dx += mask (dout a), for the eight tokens from `first`, of which a thread holds two.
template <class T, int kRank>
__device__ void add_to_dx(const Matrix& dx, const Matrix& dout, const Matrix& a, int64_t first,
                          int64_t j, uint32_t kept, float scale) {
  const int g = static_cast<int>(threadIdx.x) % kWarp / 4;
  Floats<4> sums[4] = {};
#pragma unroll 1
  for (int rank = 0; rank < kRank; rank += 16) {
    Words rows[4];
    for (int n = 0; n < 4; ++n) rows[n] = load_words(a, rank + held_row(n), j);
    const uint32_t b0 = bits_at<uint32_t>(dout, first + g, rank + held_row(0));
    const uint32_t b1 = bits_at<uint32_t>(dout, first + g, rank + held_row(2));
#pragma unroll
    for (int word = 0; word < 4; ++word) mma<T>(sums[word], transposed(rows, word), b0, b1);
  }
#pragma unroll
  for (int n = 0; n < 2; ++n) {
    const int64_t i = first + held_row(n);
    if (i >= dx.rows || j >= dx.cols) continue;
    store<T>(dx, i, j, load<T, kPack>(dx, i, j) + Floats<kPack>::of([&](int c) {
                         const bool keeps =
                             (kept >> static_cast<uint32_t>(n * kPack + c) & 1U) != 0;
                         return keeps ? sums[c / 2][c % 2 * 2 + n] * scale : 0;
                       }));
  }
}

/// A block takes 64 channels of one run of the tokens, which its warps divide. `partial` gets the
/// run's share of a's gradient.
template <class T, int kRank>
__global__ void __launch_bounds__(kBackWarps* kWarp, 1)
    back_kernel(Matrix x, Matrix keys, Matrix a, Matrix dout, Matrix dx, Matrix partial,
                DropoutAttrs attrs) {
  const int g = static_cast<int>(threadIdx.x) % kWarp / 4;
  const int64_t channels = int64_t{blockIdx.x} * kChannels;
  const int64_t j = channels + int64_t{g} * kPack;
  const float scale = 1 / (1 - attrs.probability);
  Floats<4> sums[kRank / 8][4] = {};
  for (int64_t first = int64_t{blockIdx.y * kBackWarps + threadIdx.x / kWarp} * kTokens;
       first < x.rows; first += int64_t{gridDim.y} * kBackWarps * kTokens) {
    Words rows[4];
    uint32_t kept = 0;  // a byte for each row
#pragma unroll
    for (int n = 0; n < 4; ++n) {
      const uint32_t own = kept_channels(keys, attrs, first + held_row(n), j);
      rows[n] = masked(load_words(x, first + held_row(n), j), own);
      kept |= own << static_cast<uint32_t>(n * kPack);
    }
#pragma unroll
    for (int tile = 0; tile < kRank / 8; ++tile) {
      const auto two_tokens = [&](int n) {
        return bits_at<std::uint16_t>(dout, first + held_row(n), tile * 8 + g) |
               bits_at<std::uint16_t>(dout, first + held_row(n + 1), tile * 8 + g) << 16U;
      };
      const uint32_t b0 = two_tokens(0);
      const uint32_t b1 = two_tokens(2);
#pragma unroll
      for (int word = 0; word < 4; ++word) mma<T>(sums[tile][word], transposed(rows, word), b0, b1);
    }
    if (!given(dx)) continue;
    add_to_dx<T, kRank>(dx, dout, a, first, j, kept, scale);
    add_to_dx<T, kRank>(dx, dout, a, first + 8, j, kept >> 16U, scale);
  }
#pragma unroll
  for (int tile = 0; tile < kRank / 8; ++tile) {
#pragma unroll
    for (int word = 0; word < 4; ++word) {
      sum_warps<kBackWarps>(sums[tile][word], [&](int row, int col, float total) {
        const int64_t channel = channels + (row % 8 * kPack + 2 * word + row / 8);
        const int rank = tile * 8 + col;
        if (rank < a.rows && channel < a.cols)
          element<float>(partial, blockIdx.y * a.rows + rank, channel) = total * scale;
      });
    }
  }
}

__global__ void add_runs_kernel(Matrix partial, Matrix da) {
  for_own_packs<1>(da.rows, da.cols, [&](int64_t i, int64_t j) {
    float total = element<float>(da, i, j);
    for (int64_t row = i; row < partial.rows; row += da.rows)
      total += element<float>(partial, row, j);
    element<float>(da, i, j) = total;
  });
}

/// Calls `body` with the type and the rank of a kernel, and returns whether there is one: for rows
/// of whole packs of 16-bit numbers.
template <class Body>
bool with_kernel(const Matrix& x, const Matrix& a, const Matrix& reduced, const Matrix& dx,
                 const Body& body) {
  bool packed = false;
  with_width<__half>(std::gcd(x.cols, a.rows), {x, a, reduced, dx},
                     [&]<int N>(Pack<__half, N>) { packed = N == kPack; });
  if (!packed || x.dtype == DType::F32 || a.dtype != x.dtype || a.rows > kMostRank) return false;
  const auto for_type = [&]<class T>(T) {
    if (a.rows <= 16) {
      body.template operator()<T, 16>();
    } else if (a.rows <= 32) {
      body.template operator()<T, 32>();
    } else {
      body.template operator()<T, kMostRank>();
    }
  };
  x.dtype == DType::BF16 ? for_type(__nv_bfloat16{}) : for_type(__half{});
  return true;
}

void lora_down(const CallOf<ops::LoraDown>& call) {
  const auto fused = [&]<class T, int kRank> {
    launch(down_kernel<T, kRank>, {ceil_div(call.x.rows, kTokens), 1, kDownWarps * kWarp},
           call.stream, call.x, call.keys, call.a, call.out, call.attrs);
  };
  if (!with_kernel(call.x, call.a, call.out, {}, fused)) lora::down<apply_dropout, gpu_gemm>(call);
}

void lora_down_backward(const CallOf<ops::LoraDownBackward>& call) {
  const auto fused = [&]<class T, int kRank> {
    const int64_t runs = std::min(ops::kLoraRuns, ceil_div(call.x.rows, kBackWarps * kTokens));
    const Matrix partial = call.scratch.dropped.matrix(runs * call.a.rows, call.a.cols);
    launch(back_kernel<T, kRank>, {ceil_div(call.x.cols, kChannels), runs, kBackWarps * kWarp},
           call.stream, call.x, call.keys, call.a, call.dout, call.dx, partial, call.attrs);
    launch(add_runs_kernel, thread_per_pack(call.da.rows, call.da.cols), call.stream, partial,
           call.da);
  };
  if (!with_kernel(call.x, call.a, call.dout, call.dx, fused))
    lora::down_backward<apply_dropout, gpu_gemm>(call);
}

}  // namespace

void fuse_lora_kernels(KernelSet& set) {
  set.fuse<ops::LoraDown>(lora_down);
  set.fuse<ops::LoraDownBackward>(lora_down_backward);
}

}  // namespace trimtab::cuda::TRIMTAB_PLATFORM
