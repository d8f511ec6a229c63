// The residual sum and the three norms. A block takes one head of one token, and but for HeadNorm a
// token is one head. LayerNorm is the centred one.

#include "kernels/cuda/device.h"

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

void residual(const Call& call) {
  const auto [x, bias, addend] = call.operands<3>();
  with_pack(x.cols, {x, bias, addend}, [&]<class T, int N>(Pack<T, N>) {
    launch(residual_kernel<T, N>, thread_per_pack(x.rows, x.cols / N), call.stream, x, bias,
           addend);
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

void residual_norm(const Call& call) {
  const auto [x, bias, addend, weight, y, rstd] = call.operands<6>();
  with_pack(weight.cols, {x, bias, addend, weight, y}, [&]<class T, int N>(Pack<T, N>) {
    launch(rms_norm_kernel<T, N>, block_per_head(rstd, weight.cols / N), call.stream, x, bias,
           addend, weight, y, rstd, call.attrs<NormAttrs>().epsilon);
  });
}

void rms_norm(const Call& call) {
  const auto [x, weight, y, rstd] = call.operands<4>();
  residual_norm(call.with({x, {}, {}, weight, y, rstd}));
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

void layer_norm(const Call& call) {
  const auto [x, weight, y, rstd, bias] = call.operands<5>();
  with_pack(x.cols, {x, weight, y, bias}, [&]<class T, int N>(Pack<T, N>) {
    launch(layer_norm_kernel<T, N>, block_per_row(x.rows, x.cols / N), call.stream, x, weight, y,
           rstd, bias, call.attrs<NormAttrs>().epsilon);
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

void norm_backward(const Call& call) {
  const auto [dy, x, weight, rstd, addend, dx, dweight] = call.operands<7>();
  const bool centred = call.op.kind == OpKind::LayerNormBackward;
  const Normed normed{x, rstd, centred && dweight ? call.scratch[2].matrix(x.rows, 1) : Matrix{}};
  with_pack(weight.cols, {dy, x, weight, addend, dx}, [&]<class T, int N>(Pack<T, N>) {
    launch(norm_backward_kernel<T, N>, block_per_head(rstd, weight.cols / N), call.stream, dy,
           normed, weight, addend, dx, centred);
  });
  if (dweight) add_column_sums(call, dy, normed, dweight);
}

void head_norm_backward(const Call& call) {
  const auto [dy, x, weight, rstd, dx, dweight] = call.operands<6>();
  norm_backward(call.with({dy, x, weight, rstd, {}, dx, dweight}));
}

}  // namespace

void fuse_norm_kernels(KernelSet& set) {
  set.fuse(OpKind::Residual, residual);
  set.fuse(OpKind::RmsNorm, rms_norm);
  set.fuse(OpKind::ResidualNorm, residual_norm);
  set.fuse(OpKind::RmsNormBackward, norm_backward);
  set.fuse(OpKind::HeadNorm, rms_norm);
  set.fuse(OpKind::HeadNormBackward, head_norm_backward);
  set.fuse(OpKind::LayerNorm, layer_norm);
  set.fuse(OpKind::LayerNormBackward, norm_backward);
}

}  // namespace trimtab::cuda::TRIMTAB_PLATFORM
