// The residual sum and the three norms. A block takes one head of one token, and but for HeadNorm a
// token is one head. LayerNorm is the centred one.

#include "kernels/cuda/device.h"
#include "ops/kinds/norm.h"

namespace trimtab::cuda::TRIMTAB_PLATFORM {
namespace {

/// Adds to x what is given, and returns x.
template <class T, int N>
__device__ Floats<N> add_residual(const Matrix& x, const Matrix& bias, const Matrix& addend,
                                  int64_t i, int64_t j) {
  Floats<N> sum = load<T, N>(x, i, j);
  if (given(bias)) sum = sum + load<float, N>(bias, 0, j);
  if (given(addend)) sum = sum + load<T, N>(addend, i, j);
  return given(bias) || given(addend) ? store<T>(x, i, j, sum) : sum;
}

template <class T, int N>
__global__ void residual_kernel(Matrix x, Matrix bias, Matrix addend) {
  for_own_packs<N>(x.rows, x.cols,
                   [&](int64_t i, int64_t j) { add_residual<T, N>(x, bias, addend, i, j); });
}

void residual(const CallOf<ops::Residual>& call) {
  with_pack(call.x.cols, {call.x, call.bias, call.addend}, [&]<class T, int N>(Pack<T, N>) {
    launch(residual_kernel<T, N>, thread_per_pack(call.x.rows, call.x.cols / N), call.stream,
           call.x, call.bias, call.addend);
  });
}

/// The mean of term(j) over the packs of a head.
template <int N, class Term>
__device__ float mean_of(int64_t width, const Term& term) {
  float sum = 0;
  for_row_packs<N>(width, [&](int64_t j) { sum += term(j).sum(); });
  return sum_block(sum) / static_cast<float>(width);
}

Grid block_per_head(const Matrix& rstd, int64_t packs) {
  return {rstd.rows, rstd.cols, threads_for(packs)};
}

/// Each thread reads its packs of the head again, from the cache.
template <class T, int N>
__global__ void rms_norm_kernel(Matrix x, Matrix bias, Matrix addend, Matrix weight, Matrix y,
                                Matrix rstd, float epsilon) {
  const int64_t i = blockIdx.x;
  const int64_t first = blockIdx.y * weight.cols;
  const float mean_square = mean_of<N>(weight.cols, [&](int64_t j) {
    const Floats<N> value = add_residual<T, N>(x, bias, addend, i, first + j);
    return value * value;
  });
  const float r = 1 / sqrtf(mean_square + epsilon);
  if (threadIdx.x == 0) element<float>(rstd, i, blockIdx.y) = r;
  for_row_packs<N>(weight.cols, [&](int64_t j) {
    store<T>(y, i, first + j, load<T, N>(x, i, first + j) * r * load<float, N>(weight, 0, j));
  });
}

void residual_norm(const CallOf<ops::ResidualNorm>& call) {
  with_pack(call.weight.cols, {call.x, call.bias, call.addend, call.weight, call.y},
            [&]<class T, int N>(Pack<T, N>) {
              launch(rms_norm_kernel<T, N>, block_per_head(call.rstd, call.weight.cols / N),
                     call.stream, call.x, call.bias, call.addend, call.weight, call.y, call.rstd,
                     call.attrs.epsilon);
            });
}

void rms_norm(const CallOf<ops::RmsNorm>& call) {
  residual_norm(
      {{.x = call.x, .weight = call.weight, .y = call.y, .rstd = call.rstd}, call, call.attrs});
}

template <class T, int N>
__global__ void layer_norm_kernel(Matrix x, Matrix weight, Matrix y, Matrix rstd, Matrix bias,
                                  float epsilon) {
  const int64_t i = blockIdx.x;
  const float mean = mean_of<N>(x.cols, [&](int64_t j) { return load<T, N>(x, i, j); });
  const auto centred = [&](int64_t j) { return load<T, N>(x, i, j) - mean; };
  const float variance = mean_of<N>(x.cols, [&](int64_t j) { return centred(j) * centred(j); });
  const float r = 1 / sqrtf(variance + epsilon);
  if (threadIdx.x == 0) element<float>(rstd, i) = r;
  for_row_packs<N>(x.cols, [&](int64_t j) {
    store<T>(y, i, j, centred(j) * r * load<float, N>(weight, 0, j) + load<float, N>(bias, 0, j));
  });
}

void layer_norm(const CallOf<ops::LayerNorm>& call) {
  with_pack(call.x.cols, {call.x, call.weight, call.y, call.bias}, [&]<class T, int N>(Pack<T, N>) {
    launch(layer_norm_kernel<T, N>, block_per_row(call.x.rows, call.x.cols / N), call.stream,
           call.x, call.weight, call.y, call.rstd, call.bias, call.attrs.epsilon);
  });
}

/// Fills `normed.means` if they are given.
template <class T, int N>
__global__ void norm_backward_kernel(Matrix dy, Normed normed, Matrix weight, Matrix addend,
                                     Matrix dx, bool centred) {
  const int64_t i = blockIdx.x;
  const int64_t first = blockIdx.y * weight.cols;
  const auto x = [&](int64_t j) { return load<T, N>(normed.x, i, first + j); };
  const auto weighted = [&](int64_t j) {
    return load<T, N>(dy, i, first + j) * load<float, N>(weight, 0, j);
  };
  const float mean = centred ? mean_of<N>(weight.cols, x) : 0;
  const float shift = centred ? mean_of<N>(weight.cols, weighted) : 0;
  if (threadIdx.x == 0 && given(normed.means)) element<float>(normed.means, i) = mean;
  const float r = element<float>(normed.rstd, i, blockIdx.y);
  const float along =
      r * r * mean_of<N>(weight.cols, [&](int64_t j) { return weighted(j) * (x(j) - mean); });
  for_row_packs<N>(weight.cols, [&](int64_t j) {
    const Floats<N> result = (weighted(j) - shift - (x(j) - mean) * along) * r;
    store<T>(dx, i, first + j, given(addend) ? result + load<T, N>(addend, i, first + j) : result);
  });
}

template <bool kCentred>
void norm_backward(const CallOf<ops::RmsNormBackward>& call) {
  const Normed normed{
      call.x, call.rstd,
      kCentred && call.dweight ? call.scratch.means.matrix(call.x.rows, 1) : Matrix{}};
  with_pack(call.weight.cols, {call.dy, call.x, call.weight, call.addend, call.dx},
            [&]<class T, int N>(Pack<T, N>) {
              launch(norm_backward_kernel<T, N>, block_per_head(call.rstd, call.weight.cols / N),
                     call.stream, call.dy, normed, call.weight, call.addend, call.dx, kCentred);
            });
  if (call.dweight)
    add_column_sums(call.stream, call.scratch.blocks, call.dy, normed, call.dweight);
}

}  // namespace

void fuse_norm_kernels(KernelSet& set) {
  set.fuse<ops::Residual>(residual);
  set.fuse<ops::RmsNorm>(rms_norm);
  set.fuse<ops::ResidualNorm>(residual_norm);
  set.fuse<ops::RmsNormBackward>(norm_backward<false>);
  set.fuse<ops::HeadNorm>(rms_norm);
  set.fuse<ops::HeadNormBackward>(norm_backward<false>);
  set.fuse<ops::LayerNorm>(layer_norm);
  set.fuse<ops::LayerNormBackward>(norm_backward<true>);
}

}  // namespace trimtab::cuda::TRIMTAB_PLATFORM
