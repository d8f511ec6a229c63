// The ops that work on each token by itself, each fused into one pass over the card's memory.

#include "core/random.h"
#include "kernels/cuda/device.h"

namespace trimtab::cuda::TRIMTAB_PLATFORM {
namespace {

template <class T, int N>
__global__ void dropout_kernel(Matrix in, Matrix keys, Matrix addend, Matrix out,
                               DropoutAttrs attrs) {
  const std::int32_t threshold = dropout::threshold(attrs.probability);
  const float kept = 1 / (1 - attrs.probability);
  for_own_packs<N>(in.rows, in.cols, [&](int64_t i, int64_t j) {
    const std::uint32_t low = element<std::uint32_t>(keys, i, 0);
    const std::uint32_t high = element<std::uint32_t>(keys, i, 1);
    const std::uint32_t channel = attrs.first_channel + static_cast<std::uint32_t>(j);
    const Floats<N> y = load<T, N>(in, i, j) * Floats<N>::of([&](int n) {
                          return dropout::draw(low, high, channel + n) >= threshold ? kept : 0;
                        });
    store<T>(out, i, j, given(addend) ? y + load<T, N>(addend, i, j) : y);
  });
}

void apply_dropout(const Call& call) {
  const auto [in, keys, addend, out] = call.operands<4>();
  with_pack(in.cols, {in, addend, out}, [&]<class T, int N>(Pack<T, N>) {
    launch(dropout_kernel<T, N>, thread_per_pack(in.rows, in.cols / N), call.stream, in, keys,
           addend, out, call.attrs<DropoutAttrs>());
  });
}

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

/// Each thread reads its packs of the row a second time, from the cache.
template <class T, int N>
__global__ void norm_kernel(Matrix x, Matrix bias, Matrix addend, Matrix weight, Matrix y,
                            Matrix rstd, float epsilon) {
  const int64_t i = blockIdx.x;
  float squares = 0;
  for_row_packs<N>(x.cols, [&](int64_t j) {
    const Floats<N> value = add_residual<T, N>(x, bias, addend, i, j);
    squares += (value * value).sum();
  });
  const float r = 1 / sqrtf(sum_block(squares) / static_cast<float>(x.cols) + epsilon);
  if (threadIdx.x == 0) element<float>(rstd, i) = r;
  for_row_packs<N>(x.cols, [&](int64_t j) {
    store<T>(y, i, j, load<T, N>(x, i, j) * r * load<float, N>(weight, 0, j));
  });
}

void residual_norm(const Call& call) {
  const auto [x, bias, addend, weight, y, rstd] = call.operands<6>();
  with_pack(x.cols, {x, bias, addend, weight, y}, [&]<class T, int N>(Pack<T, N>) {
    launch(norm_kernel<T, N>, block_per_row(x.rows, x.cols / N), call.stream, x, bias, addend,
           weight, y, rstd, call.attrs<NormAttrs>().epsilon);
  });
}

void rms_norm(const Call& call) {
  const auto [x, weight, y, rstd] = call.operands<4>();
  residual_norm(call.with({x, {}, {}, weight, y, rstd}));
}

template <class T, int N>
__global__ void norm_backward_kernel(Matrix dy, Matrix x, Matrix weight, Matrix rstd, Matrix addend,
                                     Matrix dx) {
  const int64_t i = blockIdx.x;
  const auto weighted = [&](int64_t j) {
    return load<T, N>(dy, i, j) * load<float, N>(weight, 0, j);
  };
  float dot = 0;
  for_row_packs<N>(x.cols, [&](int64_t j) { dot += (weighted(j) * load<T, N>(x, i, j)).sum(); });
  const float r = element<float>(rstd, i);
  const float along = sum_block(dot) * r * r / static_cast<float>(x.cols);
  for_row_packs<N>(x.cols, [&](int64_t j) {
    const Floats<N> result = (weighted(j) - load<T, N>(x, i, j) * along) * r;
    store<T>(dx, i, j, given(addend) ? result + load<T, N>(addend, i, j) : result);
  });
}

void rms_norm_backward(const Call& call) {
  const auto [dy, x, weight, rstd, addend, dx, dweight] = call.operands<7>();
  with_pack(x.cols, {dy, x, weight, addend, dx}, [&]<class T, int N>(Pack<T, N>) {
    launch(norm_backward_kernel<T, N>, block_per_row(x.rows, x.cols / N), call.stream, dy, x,
           weight, rstd, addend, dx);
  });
  if (dweight) add_column_sums(call, dy, x, rstd, dweight);
}

/// They travel as a kernel's argument, and so need no copy that the host would wait for.
struct Frequencies {
  static constexpr int64_t kMost = 128;
  float at[kMost];
};

__global__ void rope_table_kernel(Matrix positions, Matrix cosines, Matrix sines,
                                  const __grid_constant__ Frequencies frequencies) {
  for_own_packs<1>(sines.rows, sines.cols, [&](int64_t i, int64_t j) {
    const float angle = static_cast<float>(element<std::int32_t>(positions, i)) * frequencies.at[j];
    element<float>(cosines, i, j) = cosf(angle);
    element<float>(sines, i, j) = sinf(angle);
  });
}

void rope_table(const Call& call) {
  const auto [positions, table] = call.operands<2>();
  const int64_t half = table.cols / 2;
  for (int64_t first = 0; first < half; first += Frequencies::kMost) {
    const int64_t count = std::min(Frequencies::kMost, half - first);
    Frequencies some{};
    std::copy_n(call.attrs<RopeTableAttrs>().frequencies.begin() + first, count, some.at);
    launch(rope_table_kernel, thread_per_pack(table.rows, count), call.stream, positions,
           table.block(0, table.rows, first, count),
           table.block(0, table.rows, half + first, count), some);
  }
}

template <class T, int N>
__global__ void rope_kernel(Matrix x, Matrix table, float sign) {
  const int64_t half = table.cols / 2;
  for_own_packs<N>(x.rows, x.cols / 2, [&](int64_t i, int64_t pair) {
    const int64_t channel = pair % half;
    const int64_t j = 2 * pair - channel;
    const Floats<N> cos = load<float, N>(table, i, channel);
    const Floats<N> sin = load<float, N>(table, i, half + channel) * sign;
    const Floats<N> a = load<T, N>(x, i, j);
    const Floats<N> b = load<T, N>(x, i, half + j);
    store<T>(x, i, j, a * cos - b * sin);
    store<T>(x, i, half + j, b * cos + a * sin);
  });
}

void rope(const Call& call) {
  const auto [x, table] = call.operands<2>();
  with_pack(table.cols / 2, {x, table}, [&]<class T, int N>(Pack<T, N>) {
    launch(rope_kernel<T, N>, thread_per_pack(x.rows, x.cols / 2 / N), call.stream, x, table,
           call.attrs<RopeAttrs>().inverse ? -1.0F : 1.0F);
  });
}

template <int N>
__device__ Floats<N> sigmoid(const Floats<N>& x) {
  return Floats<N>::of([&](int n) { return 1 / (1 + expf(-x[n])); });
}

template <class T, int N>
__global__ void swiglu_kernel(Matrix gate_up, Matrix out) {
  for_own_packs<N>(out.rows, out.cols, [&](int64_t i, int64_t j) {
    const Floats<N> gate = load<T, N>(gate_up, i, j);
    const Floats<N> up = load<T, N>(gate_up, i, out.cols + j);
    store<T>(out, i, j, gate * sigmoid(gate) * up);
  });
}

void swiglu(const Call& call) {
  const auto [gate_up, out] = call.operands<2>();
  with_pack(out.cols, {gate_up, out}, [&]<class T, int N>(Pack<T, N>) {
    launch(swiglu_kernel<T, N>, thread_per_pack(out.rows, out.cols / N), call.stream, gate_up, out);
  });
}

template <class T, int N>
__global__ void swiglu_backward_kernel(Matrix gate_up, Matrix dout) {
  for_own_packs<N>(dout.rows, dout.cols, [&](int64_t i, int64_t j) {
    const Floats<N> gate = load<T, N>(gate_up, i, j);
    const Floats<N> up = load<T, N>(gate_up, i, dout.cols + j);
    const Floats<N> d = load<T, N>(dout, i, j);
    const Floats<N> s = sigmoid(gate);
    const auto slope = Floats<N>::of([&](int n) { return s[n] * (1 + gate[n] * (1 - s[n])); });
    store<T>(gate_up, i, j, d * up * slope);
    store<T>(gate_up, i, dout.cols + j, d * s * gate);
  });
}

void swiglu_backward(const Call& call) {
  const auto [gate_up, dout] = call.operands<2>();
  with_pack(dout.cols, {gate_up, dout}, [&]<class T, int N>(Pack<T, N>) {
    launch(swiglu_backward_kernel<T, N>, thread_per_pack(dout.rows, dout.cols / N), call.stream,
           gate_up, dout);
  });
}

}  // namespace

void fuse_layer_kernels(KernelSet& set) {
  set.fuse(OpKind::Dropout, apply_dropout);
  set.fuse(OpKind::Residual, residual);
  set.fuse(OpKind::RmsNorm, rms_norm);
  set.fuse(OpKind::ResidualNorm, residual_norm);
  set.fuse(OpKind::RmsNormBackward, rms_norm_backward);
  set.fuse(OpKind::RopeTable, rope_table);
  set.fuse(OpKind::Rope, rope);
  set.fuse(OpKind::SwiGlu, swiglu);
  set.fuse(OpKind::SwiGluBackward, swiglu_backward);
}

}  // namespace trimtab::cuda::TRIMTAB_PLATFORM
