// The ops that work on each token by itself, each fused into one pass over the GPU's memory.

#include <numeric>

#include "core/random.h"
#include "kernels/cuda/device.h"
#include "kernels/gelu.h"
#include "ops/kinds/dropout.h"
#include "ops/kinds/gelu.h"
#include "ops/kinds/rope.h"
#include "ops/kinds/swiglu.h"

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

/// They travel as a kernel's argument, and so need no copy that the host would wait for.
struct Frequencies {
  static constexpr int64_t kMost = 128;
  float at[kMost];
};

__global__ void rope_table_kernel(Matrix positions, Matrix cosines, Matrix sines,
                                  const __grid_constant__ Frequencies frequencies, float scale) {
  for_own_packs<1>(sines.rows, sines.cols, [&](int64_t i, int64_t j) {
    const float angle = static_cast<float>(element<std::int32_t>(positions, i)) * frequencies.at[j];
    element<float>(cosines, i, j) = scale * cosf(angle);
    element<float>(sines, i, j) = scale * sinf(angle);
  });
}

void rope_table(const CallOf<ops::RopeTable>& call) {
  const int64_t half = call.table.cols / 2;
  for (int64_t first = 0; first < half; first += Frequencies::kMost) {
    const int64_t count = std::min(Frequencies::kMost, half - first);
    Frequencies some{};
    std::copy_n(call.attrs.frequencies.begin() + first, count, some.at);
    launch(rope_table_kernel, thread_per_pack(call.table.rows, count), call.stream, call.positions,
           call.table.block(0, call.table.rows, first, count),
           call.table.block(0, call.table.rows, half + first, count), some, call.attrs.scale);
  }
}

template <class T, int N>
__global__ void rope_kernel(Matrix x, Matrix table, int64_t head_dim, float sign) {
  const int64_t half = table.cols / 2;
  for_own_packs<N>(x.rows, x.cols / head_dim * half, [&](int64_t i, int64_t pair) {
    const int64_t channel = pair % half;
    const int64_t j = pair / half * head_dim + channel;
    const Floats<N> cos = load<float, N>(table, i, channel);
    const Floats<N> sin = load<float, N>(table, i, half + channel) * sign;
    const Floats<N> a = load<T, N>(x, i, j);
    const Floats<N> b = load<T, N>(x, i, half + j);
    store<T>(x, i, j, a * cos - b * sin);
    store<T>(x, i, half + j, b * cos + a * sin);
  });
}

void rope(const CallOf<ops::Rope>& call) {
  const int64_t half = call.table.cols / 2;
  const int64_t head_dim = std::max(call.attrs.head_dim, call.table.cols);
  with_pack(std::gcd(half, head_dim), {call.x, call.table}, [&]<class T, int N>(Pack<T, N>) {
    launch(rope_kernel<T, N>, thread_per_pack(call.x.rows, call.x.cols / head_dim * half / N),
           call.stream, call.x, call.table, head_dim, call.attrs.inverse ? -1.0F : 1.0F);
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

void swiglu(const CallOf<ops::SwiGlu>& call) {
  with_pack(call.out.cols, {call.gate_up, call.out}, [&]<class T, int N>(Pack<T, N>) {
    launch(swiglu_kernel<T, N>, thread_per_pack(call.out.rows, call.out.cols / N), call.stream,
           call.gate_up, call.out);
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

void swiglu_backward(const CallOf<ops::SwiGluBackward>& call) {
  with_pack(call.dout.cols, {call.gate_up, call.dout}, [&]<class T, int N>(Pack<T, N>) {
    launch(swiglu_backward_kernel<T, N>, thread_per_pack(call.dout.rows, call.dout.cols / N),
           call.stream, call.gate_up, call.dout);
  });
}

/// The factor that GELU puts on x.
__device__ float gelu_gate(float x, GeluAttrs attrs) {
  return attrs.by_tanh ? 1 / (1 + expf(-x * (gelu::kLinear + gelu::kCubic * x * x)))
                       : 0.5F * (1 + erff(x * gelu::kErfScale));
}

template <class T, int N>
__global__ void gelu_kernel(Matrix in, Matrix out, GeluAttrs attrs) {
  for_own_packs<N>(in.rows, in.cols, [&](int64_t i, int64_t j) {
    const Floats<N> x = load<T, N>(in, i, j);
    store<T>(out, i, j, x * Floats<N>::of([&](int n) { return gelu_gate(x[n], attrs); }));
  });
}

void apply_gelu(const CallOf<ops::Gelu>& call) {
  with_pack(call.in.cols, {call.in, call.out}, [&]<class T, int N>(Pack<T, N>) {
    launch(gelu_kernel<T, N>, thread_per_pack(call.in.rows, call.in.cols / N), call.stream, call.in,
           call.out, call.attrs);
  });
}

__device__ float gelu_slope(float x, GeluAttrs attrs) {
  const float gate = gelu_gate(x, attrs);
  return gate + x * (attrs.by_tanh ? gate * (1 - gate) * (gelu::kLinear + 3 * gelu::kCubic * x * x)
                                   : gelu::kPeakDensity * expf(-0.5F * x * x));
}

template <class T, int N>
__global__ void gelu_backward_kernel(Matrix in, Matrix dout, GeluAttrs attrs) {
  for_own_packs<N>(in.rows, in.cols, [&](int64_t i, int64_t j) {
    const Floats<N> x = load<T, N>(in, i, j);
    const auto slope = Floats<N>::of([&](int n) { return gelu_slope(x[n], attrs); });
    store<T>(in, i, j, load<T, N>(dout, i, j) * slope);
  });
}

void gelu_backward(const CallOf<ops::GeluBackward>& call) {
  with_pack(call.in.cols, {call.in, call.dout}, [&]<class T, int N>(Pack<T, N>) {
    launch(gelu_backward_kernel<T, N>, thread_per_pack(call.in.rows, call.in.cols / N), call.stream,
           call.in, call.dout, call.attrs);
  });
}

}  // namespace

void apply_dropout(const CallOf<ops::Dropout>& call) {
  with_pack(call.in.cols, {call.in, call.addend, call.out}, [&]<class T, int N>(Pack<T, N>) {
    launch(dropout_kernel<T, N>, thread_per_pack(call.in.rows, call.in.cols / N), call.stream,
           call.in, call.keys, call.addend, call.out, call.attrs);
  });
}

void fuse_layer_kernels(KernelSet& set) {
  set.fuse<ops::Dropout>(apply_dropout);
  set.fuse<ops::RopeTable>(rope_table);
  set.fuse<ops::Rope>(rope);
  set.fuse<ops::SwiGlu>(swiglu);
  set.fuse<ops::SwiGluBackward>(swiglu_backward);
  set.fuse<ops::Gelu>(apply_gelu);
  set.fuse<ops::GeluBackward>(gelu_backward);
}

}  // namespace trimtab::cuda::TRIMTAB_PLATFORM
