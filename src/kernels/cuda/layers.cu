// The ops that work on each token by itself or with its neighbours, each fused into one pass over
// the GPU's memory.

#include <numeric>

#include "core/random.h"
#include "kernels/cuda/activation.h"
#include "ops/kinds/activation.h"
#include "ops/kinds/convolution.h"
#include "ops/kinds/dropout.h"
#include "ops/kinds/rope.h"
#include "ops/kinds/scale.h"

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
  float at[2][kMost];  ///< Of a short row, and of a long one.
  int64_t context;
  float scale;
  float growth;
};

__global__ void rope_table_kernel(Matrix positions, Matrix lengths, Matrix cosines, Matrix sines,
                                  const __grid_constant__ Frequencies by) {
  for_own_packs<1>(sines.rows, sines.cols, [&](int64_t i, int64_t j) {
    const std::int32_t position = element<std::int32_t>(positions, i);
    const bool is_long = lengths.data != nullptr && element<std::int32_t>(lengths, i) > by.context;
    const float angle = static_cast<float>(position) * by.at[is_long ? 1 : 0][j];
    const int64_t contexts = position / by.context;
    const float scale = by.scale * (1 + by.growth * log1pf(static_cast<float>(contexts)));
    element<float>(cosines, i, j) = scale * cosf(angle);
    element<float>(sines, i, j) = scale * sinf(angle);
  });
}

void rope_table(const CallOf<ops::RopeTable>& call) {
  const auto& [frequencies, scale, context, of_long, growth] = call.attrs;
  const int64_t half = call.table.cols / 2;
  for (int64_t first = 0; first < half; first += Frequencies::kMost) {
    const int64_t count = std::min(Frequencies::kMost, half - first);
    Frequencies some{{}, context > 0 ? context : INT32_MAX, scale, growth};
    std::copy_n(frequencies.begin() + first, count, some.at[0]);
    std::copy_n((of_long.empty() ? frequencies : of_long).begin() + first, count, some.at[1]);
    launch(rope_table_kernel, thread_per_pack(call.table.rows, count), call.stream, call.positions,
           call.lengths, call.table.block(0, call.table.rows, first, count),
           call.table.block(0, call.table.rows, half + first, count), some);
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

template <class T, int N>
__global__ void scale_kernel(Matrix in, Matrix factor, Matrix addend, Matrix out,
                             ScaleAttrs attrs) {
  for_own_packs<N>(in.rows, in.cols, [&](int64_t i, int64_t j) {
    const float scale =
        attrs.scale * (given(factor) ? element<float>(factor, factor.rows > 1 ? i : 0) : 1);
    const Floats<N> y = load<T, N>(in, i, j) * scale - -attrs.shift;
    store<T>(out, i, j, given(addend) ? y + load<T, N>(addend, i, j) : y);
  });
}

void scale(const CallOf<ops::Scale>& call) {
  with_pack(call.in.cols, {call.in, call.addend, call.out}, [&]<class T, int N>(Pack<T, N>) {
    launch(scale_kernel<T, N>, thread_per_pack(call.in.rows, call.in.cols / N), call.stream,
           call.in, call.factor, call.addend, call.out, call.attrs);
  });
}

template <class T, int N>
__global__ void activate_kernel(Matrix in, Matrix up, Matrix out, Activation function) {
  for_own_packs<N>(in.rows, in.cols, [&](int64_t i, int64_t j) {
    const Floats<N> x = load<T, N>(in, i, j);
    const auto y = Floats<N>::of([&](int n) { return activated(x[n], function).value; });
    store<T>(out, i, j, given(up) ? y * load<T, N>(up, i, j) : y);
  });
}

void activate(const CallOf<ops::Activate>& call) {
  with_pack(call.in.cols, {call.in, call.up, call.out}, [&]<class T, int N>(Pack<T, N>) {
    launch(activate_kernel<T, N>, thread_per_pack(call.in.rows, call.in.cols / N), call.stream,
           call.in, call.up, call.out, call.attrs.function);
  });
}

template <class T, int N>
__global__ void activate_backward_kernel(Matrix in, Matrix up, Matrix dout, Matrix din, Matrix dup,
                                         Activation function) {
  for_own_packs<N>(in.rows, in.cols, [&](int64_t i, int64_t j) {
    Floats<N> y = load<T, N>(in, i, j);
    const Floats<N> d = load<T, N>(dout, i, j);
    Floats<N> dx = given(up) ? d * load<T, N>(up, i, j) : d;
    for (int n = 0; n < N; ++n) {
      const Activated result = activated(y[n], function);
      y.at[n] = result.value;
      dx.at[n] *= result.slope;
    }
    store<T>(din, i, j, dx);
    if (given(dup)) store<T>(dup, i, j, d * y);
  });
}

void activate_backward(const CallOf<ops::ActivateBackward>& call) {
  with_pack(call.in.cols, {call.in, call.up, call.dout, call.din, call.dup},
            [&]<class T, int N>(Pack<T, N>) {
              launch(activate_backward_kernel<T, N>,
                     thread_per_pack(call.in.rows, call.in.cols / N), call.stream, call.in, call.up,
                     call.dout, call.din, call.dup, call.attrs.function);
            });
}

template <class T, int N>
__global__ void convolution_kernel(Matrix in, Matrix positions, Matrix weight, Matrix bias,
                                   Matrix out, bool transposed) {
  const int64_t taps = weight.cols / in.cols;
  for_own_packs<N>(in.rows, in.cols, [&](int64_t i, int64_t j) {
    Floats<N> sum = given(bias) ? load<float, N>(bias, 0, j) : Floats<N>{};
    for (int64_t back = 0; back < taps; ++back) {
      const int64_t later = transposed ? i + back : i;
      if (later >= in.rows || element<std::int32_t>(positions, later) < back) break;
      sum = sum + load<T, N>(in, transposed ? later : i - back, j) * Floats<N>::of([&](int n) {
                    return element<float>(weight, 0, (j + n + 1) * taps - 1 - back);
                  });
    }
    store<T>(out, i, j, sum);
  });
}

void convolution(const CallOf<ops::Convolution>& call) {
  with_pack(call.in.cols, {call.in, call.bias, call.out}, [&]<class T, int N>(Pack<T, N>) {
    launch(convolution_kernel<T, N>, thread_per_pack(call.in.rows, call.in.cols / N), call.stream,
           call.in, call.positions, call.weight, call.bias, call.out, call.attrs.transposed);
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
  set.fuse<ops::Scale>(scale);
  set.fuse<ops::Activate>(activate);
  set.fuse<ops::ActivateBackward>(activate_backward);
  set.fuse<ops::Convolution>(convolution);
}

}  // namespace trimtab::cuda::TRIMTAB_PLATFORM
