#pragma once

#include <ATen/ops/randperm.h>
#include <ATen/ops/tensor.h>

#include <cmath>

#include "kernels/check/catalog.h"
#include "ops/kinds/cache.h"

namespace trimtab::checks {

inline void store_rows(Formula& f) {
  f.write("table", Exact::given(f.values("table").index_copy(
                       0, f.values("index").flatten().to(at::kLong), f.values("in"))));
}

/// Calls step(token, its position, its state), which changes that and returns the token's result.
inline void step_through(Formula& f, const auto& step) {
  const auto flat = [](const at::Tensor& t) { return t.reshape({1, -1}); };
  std::vector<Exact> states;
  for (const at::Tensor& state : f.values("states").split(1)) states.push_back(Exact::given(state));
  std::vector<Exact> outs;
  for (int64_t i = 0; i < f.values("out").size(0); ++i) {
    const auto slot = f.values("slots")[i].item<int64_t>();
    if (slot < 0) {
      outs.push_back(Exact::given(f.values("out").new_zeros({1, f.values("out").size(1)})));
      continue;
    }
    Exact& state = states[index_of(slot)];
    outs.push_back(step(i, f.values("positions")[i].item<int64_t>(), state).moved(flat));
    state = state.moved(flat);
  }
  f.write("out", joined(outs, 0));
  f.write("states", joined(states, 0));
}

inline void convolution_step(Formula& f) {
  const at::Tensor filters = f.values("weight").reshape({f.values("in").size(1), -1});
  const int64_t taps = filters.size(1);
  step_through(f, [&](int64_t i, int64_t position, Exact& state) {
    const at::Tensor last = state.value.clone().view({taps, -1});
    last[position % taps].copy_(f.values("in")[i]);
    state = Exact::given(last);
    Terms terms = Terms::of(f.in("bias"));
    for (int64_t back = 0; back < taps && back <= position; ++back) {
      terms = terms + Terms::of(Exact::given(last[(position - back) % taps]) *
                                Exact::given(filters.select(1, -1 - back)));
    }
    return terms.total();
  });
}

inline void delta_step(Formula& f) {
  const int64_t heads = f.values("beta").size(1);
  const int64_t key_dim = f.attrs<ops::DeltaStep::Attrs>().key_dim;
  step_through(f, [&](int64_t i, int64_t position, Exact& state) {
    const auto own = [&](std::string_view name, int64_t width) {
      const at::Tensor some = f.values(name)[i].view({-1, 1, width});
      return Exact::given(some.repeat_interleave(heads / some.size(0), 0));
    };
    const Exact k = own("k", key_dim);
    state = state.moved([&](const at::Tensor& t) { return t.view({heads, key_dim, -1}); }) *
            (exp(own("log_decay", 1)) * (position == 0 ? 0 : 1));
    const Exact u =
        (own("v", f.values("v").size(1) / heads) - Terms::of(k, state).total()) * own("beta", 1);
    state = state + k.transposed() * u;
    return Terms::of(own("q", key_dim), state).total();
  });
}

/// One sequence goes on, one starts, one has a single token, and the last token is padding.
inline void cache_cases(Checker& c) {
  const Operand places{
      at::randperm(c.sizes.tokens + 3, c.random, at::kInt).slice(0, 3).unsqueeze(1), DType::I32,
      Symbol::Tokens};
  c.run<ops::StoreRows>(
      {c.fixed(c.sizes.tokens + 3, c.sizes.width, c.dtype), places, c.tokens(c.sizes.width)});

  const auto per_token = [](const std::vector<int>& values) {
    return Operand{at::tensor(values).unsqueeze(1), DType::I32, Symbol::Tokens};
  };
  const Operand positions = per_token({5, 6, 0, 1, 2, 3, 4, 9, 0});
  const Operand slots = per_token({3, 3, 0, 0, 0, 0, 0, 1, -1});
  const auto tokens = [&](int64_t cols, DType dtype) {
    return Operand{c.fixed(slots.values.size(0), cols, dtype).values, dtype, Symbol::Tokens,
                   /*margin=*/8};
  };
  const int64_t width = c.sizes.width;
  const Operand x = tokens(width, c.dtype);
  c.run<ops::ConvolutionStep>(
      {x, positions, slots, c.fixed(1, 3 * width), c.fixed(1, width), c.fixed(4, 3 * width), x});

  constexpr int64_t kHeads = 4;
  const int64_t key_dim = std::min<int64_t>(c.sizes.head_dim, 48);
  const Operand k = tokens(2 * key_dim, c.dtype);
  k.values.mul_(0.7 / std::sqrt(key_dim));
  const Operand v = tokens(kHeads * (key_dim / 2 + 2), c.dtype);
  const Operand log_decay = tokens(kHeads, DType::F32);
  const Operand beta = tokens(kHeads, DType::F32);
  log_decay.values.abs_().neg_();
  beta.values.sigmoid_();
  c.run<ops::DeltaStep>({tokens(2 * key_dim, c.dtype), k, v, log_decay, beta, positions, slots,
                         c.fixed(4, key_dim * v.values.size(1)), v},
                        {key_dim});
}

inline OpChecks cache_checks() {
  return {{{ops::StoreRows::kName, store_rows},
           {ops::ConvolutionStep::kName, convolution_step},
           {ops::DeltaStep::kName, delta_step}},
          cache_cases};
}

}  // namespace trimtab::checks
