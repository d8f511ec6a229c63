// The experts' ops, each in one launch whose size follows from the tokens alone. A block finds its
// expert and its rows in the offsets, and returns if there are none.

#include "kernels/cuda/activation.h"
#include "kernels/cuda/decoder.h"
#include "kernels/cuda/mma.h"
#include "kernels/experts.h"

namespace trimtab::cuda::TRIMTAB_PLATFORM {
namespace {

using std::int32_t;

/// A block works out kSide by kSide sums, kDepth terms at a time. Each of its eight warps has 32 by
/// 64 of them.
constexpr int kSide = 128;
constexpr int kDepth = 32;
constexpr int kRun = 8;  ///< Elements that a thread moves at once.
constexpr int kRuns = kSide * kDepth / kRun / kThreads;

/// A matrix that is read in runs along its lines. It may be gathered or packed.
struct Source {
  Matrix values;
  const int32_t* tokens;
  Decoder decoder;
  bool in_runs;  ///< Whether whole runs are aligned, and lie within a block of a packed one.

  [[nodiscard]] __device__ float one(int64_t line, int64_t col) const {
    if (values.dtype == DType::I32) return decoder.at<1>(line * values.stride + col)[0];
    if (values.dtype == DType::F32) return element<float>(values, line, col);
    return values.dtype == DType::BF16
               ? static_cast<float>(element<__nv_bfloat16>(values, line, col))
               : static_cast<float>(element<__half>(values, line, col));
  }

  /// Zeros from the line `end` on, and beyond the columns.
  template <class T>
  [[nodiscard]] __device__ Pack<T, kRun> run(int64_t line, int64_t end, int64_t col) const {
    Floats<kRun> found{};
    if (line < end && col < values.cols) {
      if (tokens != nullptr) line = tokens[line];
      if (!in_runs) {
#pragma unroll
        for (int n = 0; n < kRun; ++n) found.at[n] = col + n < values.cols ? one(line, col + n) : 0;
      } else if (values.dtype == DType::I32) {
        found = decoder.at<kRun>(line * values.stride + col);
      } else {
        return *reinterpret_cast<const Pack<T, kRun>*>(&element<T>(values, line, col));
      }
    }
    Pack<T, kRun> pack;
    for (int n = 0; n < kRun; ++n) pack.at[n] = static_cast<T>(found[n]);
    return pack;
  }
};

Source source_of(const RoutedRows& rows, DType dtype, const PackedLayout& layout = {}) {
  const Matrix& values = rows.values;
  const bool aligned = values.dtype == DType::I32
                           ? layout.block % kRun == 0
                           : values.dtype == dtype && values.stride % kRun == 0 &&
                                 reinterpret_cast<std::uintptr_t>(values.data) % kVectorBytes == 0;
  return {values, rows.tokens.row<int32_t>(0), Decoder(values, layout),
          aligned && values.cols % kRun == 0};
}

/// One side of a block's product, from a line and a column of its source on. Its terms run along
/// the lines, or else `across` them.
template <class T>
struct Side {
  using Shared = T[kSide][kDepth + kRun];

  const Source& source;
  bool across;
  int64_t line;
  int64_t end;
  int64_t col;
  Pack<T, kRun> runs[kRuns];

  /// Of a run within the tile. Neighbouring threads write to different banks.
  [[nodiscard]] __device__ int own_line(int run) const {
    const int index = static_cast<int>(threadIdx.x) + run * kThreads;
    return across ? index % kDepth : index / (kDepth / kRun);
  }
  [[nodiscard]] __device__ int own_col(int run) const {
    const int index = static_cast<int>(threadIdx.x) + run * kThreads;
    return kRun * (across ? index / kDepth : index % (kDepth / kRun));
  }

  __device__ void fetch_next() {
#pragma unroll
    for (int r = 0; r < kRuns; ++r)
      runs[r] = source.run<T>(line + own_line(r), end, col + own_col(r));
    line += across ? kDepth : 0;
    col += across ? 0 : kDepth;
  }

  __device__ void share(Shared& tile) const {
#pragma unroll
    for (int r = 0; r < kRuns; ++r) {
      if (across) {
#pragma unroll
        for (int n = 0; n < kRun; ++n) tile[own_col(r) + n][own_line(r)] = runs[r].at[n];
      } else {
        *reinterpret_cast<Pack<T, kRun>*>(&tile[own_line(r)][own_col(r)]) = runs[r];
      }
    }
  }
};

/// Calls take(row, column, sum) for the thread's sums over `depth` terms. The next terms are on
/// their way while it multiplies. In fp32 it does without the tensor cores.
template <class T, class Take>
__device__ void multiply(Side<T> a, Side<T> b, int64_t depth, const Take& take) {
  alignas(kVectorBytes) __shared__ typename Side<T>::Shared left;
  alignas(kVectorBytes) __shared__ typename Side<T>::Shared right;
  const int warp = static_cast<int>(threadIdx.x) / kWarp;
  const int g = static_cast<int>(threadIdx.x) % kWarp / 4;
  const int t = static_cast<int>(threadIdx.x) % 4;
  const int top = warp / 2 * 32 + g;
  const int first = warp % 2 * 64;
  Floats<4> sums[2][8] = {};
  a.fetch_next();
  b.fetch_next();
  for (int64_t done = 0; done < depth; done += kDepth) {
    __syncthreads();  // the last terms may still be read
    a.share(left);
    b.share(right);
    __syncthreads();
    if (done + kDepth < depth) {
      a.fetch_next();
      b.fetch_next();
    }
#pragma unroll 1
    for (int k = 0; k < kDepth; k += std::is_same_v<T, float> ? 1 : 16) {
#pragma unroll
      for (int tile = 0; tile < 16; ++tile) {
        Floats<4>& own = sums[tile / 8][tile % 8];
        const int row = top + tile / 8 * 16;
        const int col = first + tile % 8 * 8;
        if constexpr (std::is_same_v<T, float>) {
          for (int n = 0; n < 4; ++n)
            own.at[n] += left[row + n / 2 * 8][k] * right[col + 2 * t + n % 2][k];
        } else {
          const auto word = [&](const T* line, int half) {
            return *reinterpret_cast<const std::uint32_t*>(line + k + 8 * half + 2 * t);
          };
          mma<T>(own,
                 {word(left[row], 0), word(left[row + 8], 0), word(left[row], 1),
                  word(left[row + 8], 1)},
                 word(right[col + g], 0), word(right[col + g], 1));
        }
      }
    }
  }
#pragma unroll
  for (int tile = 0; tile < 16; ++tile) {
#pragma unroll
    for (int n = 0; n < 4; ++n) {
      take(top + tile / 8 * 16 + n / 2 * 8, first + tile % 8 * 8 + 2 * t + n % 2,
           sums[tile / 8][tile % 8][n]);
    }
  }
}

template <class T>
__global__ void __launch_bounds__(kThreads, 1)
    grouped_matmul_kernel(const __grid_constant__ Source a, const __grid_constant__ Source b,
                          const int32_t* offsets, int64_t experts, bool transpose_b, float alpha,
                          Matrix addend, Matrix out) {
  int64_t e = 0;
  int64_t skipped = int64_t{blockIdx.x} * kSide;
  for (; e < experts && skipped >= offsets[e + 1] - offsets[e]; ++e)
    skipped -= round_up(offsets[e + 1] - offsets[e], kSide);
  if (e == experts) return;
  const int64_t row = offsets[e] + skipped;
  const int64_t end = offsets[e + 1];
  const int64_t col = int64_t{blockIdx.y} * kSide;
  const int64_t depth = a.values.cols;
  const int64_t lines = transpose_b ? out.cols : depth;
  multiply<T>({a, false, row, end, 0},
              {b, !transpose_b, e * lines + (transpose_b ? col : 0), (e + 1) * lines,
               transpose_b ? 0 : col},
              depth, [&](int i, int j, float sum) {
                if (row + i >= end || col + j >= out.cols) return;
                const float before = given(addend) ? load<T, 1>(addend, row + i, col + j)[0] : 0;
                element<T>(out, row + i, col + j) = static_cast<T>(before + alpha * sum);
              });
}

void grouped_matmul(const CallOf<ops::GroupedMatmul>& call) {
  const GroupedAttrs& attrs = call.attrs;
  const RoutedRows a = RoutedRows::of(call.a, call.tokens, attrs.slots);
  const Matrix out = routed(call.out, attrs.slots);
  if (out.rows == 0) return;
  const Matrix b = in_stack(call.b, 0, 1, attrs.transpose_b ? a.values.cols : out.cols);
  // An expert has each token once at most.
  const int64_t tiles =
      std::min(out.rows / kSide + attrs.experts, attrs.experts * ceil_div(call.a.rows, kSide));
  with_type(out.dtype, [&]<class T>(T) {
    launch(grouped_matmul_kernel<T>, {tiles, ceil_div(out.cols, kSide), kThreads}, call.stream,
           source_of(a, out.dtype), source_of({b, {}}, out.dtype, attrs.layout),
           call.offsets.row<int32_t>(0) + attrs.first, attrs.experts, attrs.transpose_b,
           attrs.alpha, routed(call.addend, attrs.slots), out);
  });
}

template <class T>
__global__ void __launch_bounds__(kThreads, 1)
    grouped_gradient_kernel(const __grid_constant__ Source a, const __grid_constant__ Source b,
                            const int32_t* offsets, float alpha, float* totals) {
  const int64_t e = blockIdx.y;
  const int64_t begin = offsets[e];
  const int64_t end = offsets[e + 1];
  if (begin == end) return;
  const int64_t height = a.values.cols;
  const int64_t width = b.values.cols;
  const int64_t row = blockIdx.x / ceil_div(width, kSide) * kSide;
  const int64_t col = blockIdx.x % ceil_div(width, kSide) * kSide;
  multiply<T>({a, true, begin, end, row}, {b, true, begin, end, col}, end - begin,
              [&](int i, int j, float sum) {
                if (row + i < height && col + j < width)
                  totals[(e * height + row + i) * width + col + j] += alpha * sum;
              });
}

void grouped_gradient(const CallOf<ops::GroupedGradient>& call) {
  const GroupedAttrs& attrs = call.attrs;
  const Source a = source_of(RoutedRows::of(call.a, call.a_tokens, attrs.slots), call.a.dtype);
  const Source b = source_of(RoutedRows::of(call.b, call.b_tokens, attrs.slots), call.a.dtype);
  const int64_t tiles = ceil_div(a.values.cols, kSide) * ceil_div(b.values.cols, kSide);
  with_type(call.a.dtype, [&]<class T>(T) {
    launch(grouped_gradient_kernel<T>, {tiles, attrs.experts, kThreads}, call.stream, a, b,
           call.offsets.row<int32_t>(0) + attrs.first, attrs.alpha, call.total.row<float>(0));
  });
}

/// A block takes a token, and each warp finds its routed rows for itself.
template <class T, int N>
__global__ void combine_kernel(Matrix rows, Matrix places, Matrix sorted, Matrix out,
                               Matrix unsorted) {
  const int64_t i = blockIdx.x;
  if (given(unsorted)) {
    for_row_packs<1>(places.cols, [&](int64_t e) {
      const int32_t row = element<int32_t>(places, i, e);
      element<float>(unsorted, i, e) = row >= 0 ? element<float>(sorted, 0, row) : 0;
    });
  }
  for (int64_t done = 0; done < out.cols; done += int64_t{blockDim.x} * N) {
    const int64_t j = done + int64_t{threadIdx.x} * N;
    Floats<N> sum{};
    for (int64_t first = 0; first < places.cols; first += kWarp) {
      const int64_t e = first + threadIdx.x % kWarp;
      const bool has_row = e < places.cols && element<int32_t>(places, i, e) >= 0;
      for (unsigned lanes = __ballot_sync(kAllLanes, has_row); lanes != 0; lanes &= lanes - 1) {
        const int32_t row = element<int32_t>(places, i, first + __ffs(static_cast<int>(lanes)) - 1);
        if (j < out.cols) sum = sum + load<T, N>(rows, row, j);
      }
    }
    if (j < out.cols) store<T>(out, i, j, sum);
  }
}

void combine(const CallOf<ops::Combine>& call) {
  const Matrix rows = routed(call.rows, call.rows.cols / call.out.cols);
  with_pack(call.out.cols, {rows, call.out}, [&]<class T, int N>(Pack<T, N>) {
    launch(combine_kernel<T, N>, block_per_row(call.out.rows, call.out.cols / N), call.stream, rows,
           call.places, call.sorted, call.out, call.unsorted);
  });
}

struct Unit {
  float value;
  float by_gate;
  float by_up;
};

__device__ Unit unit_of(float raw, float raw_up, const ExpertActivationAttrs& attrs) {
  if (attrs.limit == 0) {
    const Activated gate = activated(raw, attrs.function);
    return {gate.value * raw_up, gate.slope * raw_up, gate.value};
  }
  const bool too_high = raw > attrs.limit;
  const bool too_far = fabsf(raw_up) > attrs.limit;
  const Activated gate = activated((too_high ? attrs.limit : raw) * attrs.alpha, Activation::Silu);
  const float value = gate.value / attrs.alpha;
  const float up = (too_far ? copysignf(attrs.limit, raw_up) : raw_up) + 1;
  return {value * up, too_high ? 0 : gate.slope * up, too_far ? 0 : value};
}

/// A block takes a routed row. Without `dsorted` it is the forward, and writes `narrow`.
template <class T>
__global__ void expert_activation_kernel(Matrix gate_up, Matrix sorted, const int32_t* rows,
                                         Matrix narrow, Matrix dsorted,
                                         ExpertActivationAttrs attrs) {
  const int64_t i = blockIdx.x;
  if (i >= *rows) return;
  const float weight = element<float>(sorted, 0, i);
  float sum = 0;
  for_row_packs<1>(narrow.cols, [&](int64_t j) {
    T& gate = element<T>(gate_up, i, attrs.limit > 0 ? 2 * j : j);
    T& up = element<T>(gate_up, i, attrs.limit > 0 ? 2 * j + 1 : narrow.cols + j);
    const Unit unit = unit_of(static_cast<float>(gate), static_cast<float>(up), attrs);
    if (!given(dsorted)) {
      element<T>(narrow, i, j) = static_cast<T>(unit.value * weight);
      return;
    }
    const auto d = static_cast<float>(element<T>(narrow, i, j));
    sum += d * unit.value;
    gate = static_cast<T>(d * weight * unit.by_gate);
    up = static_cast<T>(d * weight * unit.by_up);
  });
  if (!given(dsorted)) return;
  sum = sum_block(sum);
  if (threadIdx.x == 0) element<float>(dsorted, 0, i) = sum;
}

void activate(const auto& call, const Matrix& narrow, const Matrix& dsorted) {
  const Matrix rows = routed(narrow, call.sorted.cols);
  with_type(rows.dtype, [&]<class T>(T) {
    launch(expert_activation_kernel<T>, block_per_row(rows.rows, rows.cols), call.stream,
           routed(call.gate_up, call.sorted.cols), call.sorted,
           call.offsets.template row<int32_t>(0) + call.offsets.cols - 1, rows, dsorted,
           call.attrs);
  });
}

void expert_activation(const CallOf<ops::ExpertActivation>& call) { activate(call, call.out, {}); }

void expert_activation_backward(const CallOf<ops::ExpertActivationBackward>& call) {
  activate(call, call.dout, call.dsorted);
}

}  // namespace

void fuse_expert_kernels(KernelSet& set) {
  set.fuse<ops::GroupedMatmul>(grouped_matmul);
  set.fuse<ops::GroupedGradient>(grouped_gradient);
  set.fuse<ops::Combine>(combine);
  set.fuse<ops::ExpertActivation>(expert_activation);
  set.fuse<ops::ExpertActivationBackward>(expert_activation_backward);
}

}  // namespace trimtab::cuda::TRIMTAB_PLATFORM
