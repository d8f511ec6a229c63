#include "ops/kinds/cache.h"

#include <cmath>

#include "kernels/cpu/isa/vector.h"

namespace trimtab::cpu::TRIMTAB_ISA {
namespace {

void store_rows(const CallOf<ops::StoreRows>& call) {
  with_type(call.in.dtype, [&]<class T>(T) {
    for (int64_t i = 0; i < call.in.rows; ++i)
      std::copy_n(call.in.row<T>(i), call.in.cols,
                  call.table.row<T>(*call.index.row<std::int32_t>(i)));
  });
}

/// Calls body(token, its position, its state), or for padding writes these columns of the result.
template <class T>
void for_tokens(const auto& call, int64_t first, int64_t count, const auto& body) {
  for (int64_t i = 0; i < call.out.rows; ++i) {
    if (const int64_t slot = *call.slots.template row<std::int32_t>(i); slot >= 0) {
      body(i, *call.positions.template row<std::int32_t>(i), call.states.template row<float>(slot));
    } else {
      std::fill_n(call.out.template row<T>(i) + first, count, T(0));
    }
  }
}

void convolution_step(const CallOf<ops::ConvolutionStep>& call) {
  const int64_t channels = call.in.cols;
  const int64_t taps = call.weight.cols / channels;
  for_column_ranges(call.in, [&]<class T>(T, int64_t first, int64_t count) {
    for_tokens<T>(call, first, count, [&](int64_t i, int64_t position, float* state) {
      const int64_t place = position % taps;
      for (int64_t c = first; c < first + count; ++c) {
        const float* last_tap = call.weight.row<float>(0) + (c + 1) * taps - 1;
        state[place * channels + c] = call.in.row<T>(i)[c];
        float sum = call.bias ? call.bias.row<float>(0)[c] : 0;
        for (int64_t back = 0; back < taps && back <= position; ++back)
          sum += last_tap[-back] * state[(place - back + (back > place ? taps : 0)) * channels + c];
        call.out.row<T>(i)[c] = sum;
      }
    });
  });
}

void delta_step(const CallOf<ops::DeltaStep>& call) {
  const int64_t heads = call.beta.cols;
  const int64_t key_dim = call.attrs.key_dim;
  const int64_t dim = call.v.cols / heads;
  const int64_t group = heads / (call.k.cols / key_dim);
  with_type(call.v.dtype, [&]<class T>(T) {
    parallel_tasks(heads, call.threads, [&](int64_t head, int /*thread*/) {
      for_tokens<T>(call, head * dim, dim, [&](int64_t i, int64_t position, float* states) {
        float* state = states + head * key_dim * dim;
        if (position == 0) std::fill_n(state, key_dim * dim, 0.0F);
        const T* q = call.q.row<T>(i) + head / group * key_dim;
        const T* k = call.k.row<T>(i) + head / group * key_dim;
        const Vec decay(std::exp(call.log_decay.row<float>(i)[head]));
        const Vec beta(call.beta.row<float>(i)[head]);
        for_vectors(dim, [&](int64_t j, auto lanes) {
          Vec known(0);
          for (int64_t d = 0; d < key_dim; ++d)
            known = known + Vec(k[d]) * load(state + d * dim + j, lanes);
          const Vec u = (load(call.v.row<T>(i) + head * dim + j, lanes) - known * decay) * beta;
          Vec out(0);
          for (int64_t d = 0; d < key_dim; ++d) {
            const Vec next = load(state + d * dim + j, lanes) * decay + Vec(k[d]) * u;
            store(state + d * dim + j, next, lanes);
            out = out + Vec(q[d]) * next;
          }
          store(call.out.row<T>(i) + head * dim + j, out, lanes);
        });
      });
    });
  });
}

}  // namespace

void add_cache_kernels(KernelSet& set) {
  set.add<ops::StoreRows>(store_rows);
  set.add<ops::ConvolutionStep>(convolution_step);
  set.add<ops::DeltaStep>(delta_step);
}

}  // namespace trimtab::cpu::TRIMTAB_ISA
