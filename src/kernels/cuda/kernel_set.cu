// The cuda set's table, and its ops on whole buffers: tables, sums and the optimizer. None uses
// atomics: the order of each sum follows from the shapes alone, so ranks get the same bits.

#include <cmath>

#include "kernels/cuda/device.h"
#include "ops/kinds/adamw.h"
#include "ops/kinds/column_sum.h"
#include "ops/kinds/rows.h"
#include "ops/kinds/sum.h"

namespace trimtab::cuda::TRIMTAB_PLATFORM {
namespace {

template <class From, class T, int N>
__global__ void gather_rows_kernel(Matrix table, Matrix index, Matrix out, Matrix addend,
                                   int64_t first_index) {
  for_own_packs<N>(out.rows, out.cols, [&](int64_t i, int64_t j) {
    const int64_t source = element<std::int32_t>(index, i) - first_index;
    Floats<N> sum = given(addend) ? load<T, N>(addend, i, j) : Floats<N>{};
    if (source >= 0 && source < table.rows) sum = sum + load<From, N>(table, source, j);
    store<T>(out, i, j, sum);
  });
}

void gather_rows(const CallOf<ops::GatherRows>& call) {
  with_type(call.table.dtype, [&]<class From>(From) {
    with_pack(call.out.cols, {call.out, call.table, call.addend}, [&]<class T, int N>(Pack<T, N>) {
      launch(gather_rows_kernel<From, T, N>, thread_per_pack(call.out.rows, call.out.cols / N),
             call.stream, call.table, call.index, call.out, call.addend, call.attrs.first_index);
    });
  });
}

/// The block of a word's first token adds all that word's tokens, in their order. Each warp finds
/// them for itself, 32 indices at a time.
template <class To, class T, int N>
__global__ void scatter_add_rows_kernel(Matrix table, Matrix index, Matrix in, TableAttrs attrs) {
  const int64_t own = blockIdx.x;
  const std::int32_t word = element<std::int32_t>(index, own);
  const int64_t target = word - attrs.first_index;
  if (word == attrs.skipped_index || target < 0 || target >= table.rows) return;
  for (int64_t first = 0; first < in.rows; first += kWarp) {
    const int64_t seen = first + threadIdx.x % kWarp;
    const bool same = seen < in.rows && element<std::int32_t>(index, seen) == word;
    for (unsigned lanes = __ballot_sync(kAllLanes, same); lanes != 0; lanes &= lanes - 1) {
      const int64_t i = first + __ffs(static_cast<int>(lanes)) - 1;
      if (i < own) return;
      for_row_packs<N>(in.cols, [&](int64_t j) {
        store<To>(table, target, j, load<To, N>(table, target, j) + load<T, N>(in, i, j));
      });
    }
  }
}

void scatter_add_rows(const CallOf<ops::ScatterAddRows>& call) {
  with_type(call.table.dtype, [&]<class To>(To) {
    with_pack(call.in.cols, {call.in, call.table}, [&]<class T, int N>(Pack<T, N>) {
      launch(scatter_add_rows_kernel<To, T, N>, block_per_row(call.in.rows, call.in.cols / N),
             call.stream, call.table, call.index, call.in, call.attrs);
    });
  });
}

/// Row r of `out` gets, or with `adding` is increased by, the sum of every row that is r modulo the
/// rows of `out`.
template <class T, int N>
__global__ void column_sums_kernel(Matrix in, Normed factor, int64_t head_dim, Matrix out,
                                   bool adding) {
  for_own_packs<N>(out.rows, out.cols, [&](int64_t run, int64_t j) {
    const int64_t head = j / head_dim;
    Floats<N> sum{};
    for (int64_t i = run; i < in.rows; i += out.rows) {
      Floats<N> term = load<T, N>(in, i, j);
      if (given(factor.x)) {
        const float mean = given(factor.means) ? element<float>(factor.means, i) : 0;
        term = term * (load<T, N>(factor.x, i, j) - mean) * element<float>(factor.rstd, i, head);
      }
      sum = sum + term;
    }
    store<float>(out, run, j, adding ? sum + load<float, N>(out, run, j) : sum);
  });
}

void sum_columns(void* stream, const Matrix& in, const Normed& factor, const Matrix& out,
                 bool adding) {
  const int64_t head_dim = factor.x ? in.cols / factor.rstd.cols : in.cols;
  with_pack(head_dim, {in, factor.x, out}, [&]<class T, int N>(Pack<T, N>) {
    launch(column_sums_kernel<T, N>, thread_per_pack(out.rows, out.cols / N), stream, in, factor,
           head_dim, out, adding);
  });
}

void column_sum(const CallOf<ops::ColumnSum>& call) {
  add_column_sums(call.stream, call.scratch, call.in, {}, call.total);
}

/// Each block sums its share of a flat buffer, packs in fp32 and those in doubles.
template <int N>
__global__ void partial_sums_kernel(Matrix in, Matrix partials, bool squares) {
  const int64_t step = static_cast<int64_t>(gridDim.x) * blockDim.x * N;
  double sum = 0;
  for (int64_t j = own_column<N>(); j < in.cols; j += step) {
    const Floats<N> x = load<float, N>(in, 0, j);
    sum += (squares ? x * x : x).sum();
  }
  sum = sum_block(sum);
  if (threadIdx.x == 0) element<float>(partials, 0, blockIdx.x) = static_cast<float>(sum);
}

__global__ void total_kernel(Matrix partials, Matrix total) {
  double sum = 0;
  for_row_packs<1>(partials.cols, [&](int64_t j) { sum += element<float>(partials, 0, j); });
  sum = sum_block(sum);
  if (threadIdx.x == 0) element<double>(total, 0) += sum;
}

void sum(const CallOf<ops::Sum>& call) {
  constexpr int64_t kMostBlocks = 1024;
  const Matrix flat = call.in.block(0, 1, 0, call.in.rows * call.in.cols);
  if (flat.cols == 0) return;
  with_width<float>(flat.cols, {flat}, [&]<int N>(Pack<float, N>) {
    const int64_t blocks = std::min(kMostBlocks, ceil_div(flat.cols / N, kThreads));
    const Matrix partials = call.scratch.first.matrix(1, blocks);
    launch(partial_sums_kernel<N>, {blocks, 1, kThreads}, call.stream, flat, partials,
           call.attrs.squares);
    launch(total_kernel, block_per_row(1, blocks), call.stream, partials, call.total);
  });
}

struct AdamFactors {
  float clip;
  float decay;
  float pull;  ///< Plain Adam's decay, which is added to the gradient.
  float mean_rate;
  float variance_kept;
  float variance_rate;
  float unbias;
  float epsilon;
  float step_size;
};

template <class T, int N>
__global__ void adamw_kernel(Matrix weight, Matrix gradient, Matrix mean, Matrix variance,
                             Matrix copy, AdamFactors by) {
  for_own_packs<N>(1, weight.cols, [&](int64_t i, int64_t j) {
    const Floats<N> w = load<float, N>(weight, i, j);
    const Floats<N> g = load<float, N>(gradient, i, j) * by.clip + w * by.pull;
    const Floats<N> old_mean = load<float, N>(mean, i, j);
    const Floats<N> m = old_mean + (g - old_mean) * by.mean_rate;
    const Floats<N> v =
        load<float, N>(variance, i, j) * by.variance_kept + g * by.variance_rate * g;
    const auto updated = Floats<N>::of([&](int n) {
      return w[n] * by.decay - by.step_size * m[n] / (sqrtf(v[n]) * by.unbias + by.epsilon);
    });
    store<float>(mean, i, j, m);
    store<float>(variance, i, j, v);
    store<float>(weight, i, j, updated);
    if (given(copy)) store<T>(copy, i, j, updated);
  });
}

void adamw(const CallOf<ops::AdamW>& call) {
  const auto& adam = call.attrs;
  const double rate = call.scalars.learning_rate;
  const auto step = static_cast<double>(call.scalars.step);
  const auto narrow = [](double value) { return static_cast<float>(value); };
  const AdamFactors factors{.clip = call.scalars.gradient_scale,
                            .decay = narrow(adam.decoupled ? 1 - rate * adam.weight_decay : 1),
                            .pull = narrow(adam.decoupled ? 0 : adam.weight_decay),
                            .mean_rate = narrow(1 - adam.beta1),
                            .variance_kept = narrow(adam.beta2),
                            .variance_rate = narrow(1 - adam.beta2),
                            .unbias = narrow(1 / std::sqrt(1 - std::pow(adam.beta2, step))),
                            .epsilon = narrow(adam.epsilon),
                            .step_size = narrow(rate / (1 - std::pow(adam.beta1, step)))};
  with_type(call.copy.dtype, [&]<class T>(T) {
    with_width<float>(
        call.weight.cols, {call.weight, call.gradient, call.mean, call.variance, call.copy},
        [&]<int N>(Pack<float, N>) {
          launch(adamw_kernel<T, N>, thread_per_pack(1, call.weight.cols / N), call.stream,
                 call.weight, call.gradient, call.mean, call.variance, call.copy, factors);
        });
  });
}

}  // namespace

void add_column_sums(void* stream, const ops::Blocks<Scratch>& room, const Matrix& in,
                     const Normed& factor, const Matrix& total) {
  if (in.rows == 0) return;
  Matrix partials = room.first.matrix(std::min(tile::kPartialSums, ceil_div(in.rows, 8)), in.cols);
  sum_columns(stream, in, factor, partials, /*adding=*/false);
  if (total.cols < in.cols) {
    sum_columns(stream, partials, {}, room.second.matrix(1, in.cols), /*adding=*/false);
    partials = room.second.matrix(in.cols / total.cols, total.cols);
  }
  sum_columns(stream, partials, {}, total, /*adding=*/true);
}

/// Turns the aten set for a GPU into the cuda set. Zero, Convert, Add and TransposeHeads are one
/// pass in ATen too.
// NOLINTNEXTLINE(misc-use-internal-linkage): declared for each platform by the caller
void fuse_kernels(KernelSet& set) {
  set.name = "cuda";
  set.fuse<ops::GatherRows>(gather_rows);
  set.fuse<ops::ScatterAddRows>(scatter_add_rows);
  set.fuse<ops::ColumnSum>(column_sum);
  set.fuse<ops::Sum>(sum);
  set.fuse<ops::AdamW>(adamw);
  fuse_dequantize_kernel(set);
  fuse_norm_kernels(set);
  fuse_layer_kernels(set);
  fuse_lora_kernels(set);
  fuse_expert_kernels(set);
  fuse_head_kernels(set);
}

}  // namespace trimtab::cuda::TRIMTAB_PLATFORM
