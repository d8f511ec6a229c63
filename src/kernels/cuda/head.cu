// Cross-entropy between the head's matmuls: a block for each token, which reads its logits twice.

#include <cfloat>

#include "kernels/cuda/device.h"
#include "kernels/head.h"

namespace trimtab::cuda::TRIMTAB_PLATFORM {
namespace {

constexpr int kRowThreads = 512;

/// A row's softmax is exp(logit - top) / total.
struct Softmax {
  float top;
  float total;
};

template <int N>
__device__ Floats<N> logits_at(const head::Chunk& chunk, int64_t j) {
  const Floats<N> z = load<float, N>(chunk.logits, blockIdx.x, j);
  if (chunk.softcap == 0) return z;
  return Floats<N>::of([&](int n) { return chunk.softcap * tanhf(z[n] / chunk.softcap); });
}

/// In one pass: a thread rescales its sum when its maximum grows. A NaN reaches the total.
template <int N>
__device__ Softmax softmax_of_row(const head::Chunk& chunk) {
  float top = -FLT_MAX;
  float total = 0;
  for_row_packs<N>(chunk.logits.cols, [&](int64_t j) {
    const Floats<N> z = logits_at<N>(chunk, j);
    const float before = top;
    for (int n = 0; n < N; ++n) top = fmaxf(top, z[n]);
    total =
        total * expf(before - top) + Floats<N>::of([&](int n) { return expf(z[n] - top); }).sum();
  });
  const float highest = reduce_block(top, [](float a, float b) { return fmaxf(a, b); });
  return {highest, sum_block(total * expf(top - highest))};
}

/// The label's column, which may lie outside a slice.
__device__ int64_t label_of_row(const head::Chunk& chunk) {
  return element<std::int32_t>(chunk.labels, blockIdx.x) - chunk.first_word;
}

__device__ float logit_of_label(const head::Chunk& chunk) {
  const int64_t label = label_of_row(chunk);
  const bool inside = label >= 0 && label < chunk.logits.cols;
  return inside ? logits_at<1>(chunk, label)[0] : 0;
}

template <class T, int N>
__device__ void write_gradient(const head::Chunk& chunk, const Softmax& softmax) {
  if (!given(chunk.dlogits)) return;
  const int64_t label = label_of_row(chunk);
  const float scale =
      chunk.scale * (given(chunk.weights) ? element<float>(chunk.weights, blockIdx.x) : 1);
  const float share = scale / softmax.total;
  const float per_cap = chunk.softcap > 0 ? 1 / chunk.softcap : 0;
  for_row_packs<N>(chunk.logits.cols, [&](int64_t j) {
    const Floats<N> z = logits_at<N>(chunk, j);
    store<T>(chunk.dlogits, blockIdx.x, j, Floats<N>::of([&](int n) {
               const float of_cap = z[n] * per_cap;
               return (expf(z[n] - softmax.top) * share - (j + n == label ? scale : 0)) *
                      (1 - of_cap * of_cap);
             }));
  });
}

template <class T, int N>
__global__ void __launch_bounds__(kRowThreads) cross_entropy_kernel(head::Chunk chunk) {
  // Read before the softmax's barriers, after which the gradient may overwrite it.
  const float target = logit_of_label(chunk);
  const Softmax softmax = softmax_of_row<N>(chunk);
  if (threadIdx.x == 0) {
    element<float>(chunk.per_token, blockIdx.x) = logf(softmax.total) + (softmax.top - target);
    if (given(chunk.hits)) element<float>(chunk.hits, blockIdx.x) = target >= softmax.top ? 1 : 0;
  }
  write_gradient<T, N>(chunk, softmax);
}

template <int N>
__global__ void __launch_bounds__(kRowThreads) statistics_kernel(head::Chunk chunk) {
  const Softmax softmax = softmax_of_row<N>(chunk);
  if (threadIdx.x != 0) return;
  element<float>(chunk.per_token, blockIdx.x, 0) = softmax.top + logf(softmax.total);
  element<float>(chunk.per_token, blockIdx.x, 1) = logit_of_label(chunk);
  element<float>(chunk.per_token, blockIdx.x, 2) = softmax.top;
}

template <class T, int N>
__global__ void __launch_bounds__(kRowThreads) loss_gradient_kernel(head::Chunk chunk) {
  write_gradient<T, N>(chunk, {element<float>(chunk.per_token, blockIdx.x), 1});
}

void launch_rows(void (*kernel)(head::Chunk), const head::Chunk& chunk, int width) {
  launch(kernel, block_per_row(chunk.logits.rows, chunk.logits.cols / width, kRowThreads),
         chunk.stream, chunk);
}

struct Primitives {
  static constexpr Device kPlannedFor = Device::Cuda;

  static void gemm(const Gemm& gemm) { gpu_gemm(gemm); }

  static void cross_entropy(const head::Chunk& chunk) {
    with_pack(chunk.logits.cols, {chunk.dlogits, chunk.logits}, [&]<class T, int N>(Pack<T, N>) {
      launch_rows(cross_entropy_kernel<T, N>, chunk, N);
    });
  }

  static void statistics(const head::Chunk& chunk) {
    with_width<float>(chunk.logits.cols, {chunk.logits},
                      [&]<int N>(Pack<float, N>) { launch_rows(statistics_kernel<N>, chunk, N); });
  }

  static void loss_gradient(const head::Chunk& chunk) {
    with_pack(chunk.logits.cols, {chunk.dlogits, chunk.logits}, [&]<class T, int N>(Pack<T, N>) {
      launch_rows(loss_gradient_kernel<T, N>, chunk, N);
    });
  }
};

}  // namespace

void fuse_head_kernels(KernelSet& set) {
  set.fuse<ops::HeadLoss>(head::loss<Primitives>);
  set.fuse<ops::HeadStatistics>(head::statistics<Primitives>);
  set.fuse<ops::HeadBackward>(head::backward<Primitives>);
}

}  // namespace trimtab::cuda::TRIMTAB_PLATFORM
