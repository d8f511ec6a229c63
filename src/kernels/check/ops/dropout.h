#pragma once

#include <ATen/TensorOperators.h>
#include <ATen/ops/empty.h>

#include "core/random.h"
#include "kernels/check/catalog.h"
#include "ops/kinds/dropout.h"

namespace trimtab::checks {

/// The words of `count` channels from `first`, for each row's key.
inline at::Tensor random_words(const at::Tensor& keys, int64_t first, int64_t count) {
  const at::Tensor words = at::empty({keys.size(0), count}, at::kInt);
  const auto key = keys.accessor<std::int32_t, 2>();
  auto word = words.accessor<std::int32_t, 2>();
  const auto bits = [](int64_t value) { return static_cast<std::uint32_t>(value); };
  for (int64_t i = 0; i < keys.size(0); ++i) {
    for (int64_t j = 0; j < count; ++j) {
      word[i][j] = static_cast<std::int32_t>(
          dropout::word(bits(key[i][0]), bits(key[i][1]), bits(first + j)));
    }
  }
  return words;
}

inline Exact dropout_mask(const at::Tensor& keys, int64_t first, int64_t count, float probability) {
  const at::Tensor draws =
      random_words(keys, first, count).bitwise_right_shift(8).bitwise_and(0xFFFFFF);
  return Exact::given(draws >= dropout::threshold(probability)) /
         (1 - Exact::constant(probability));
}

inline void random_channels(Formula& f) {
  const auto [probability, first] = f.attrs<DropoutAttrs>();
  const int64_t cols = f.values("out").size(1);
  f.write("out", f.is<ops::SplitKeys>()
                     ? Exact::given(random_words(f.values("keys"), first, cols))
                     : f.with_addend(f.in("in") *
                                     dropout_mask(f.values("keys"), first, cols, probability)));
}

inline void add_noise(Formula& f) {
  const auto [alpha, first] = f.attrs<NoiseAttrs>();
  const int64_t cols = f.values("out").size(1);
  const at::Tensor draws =
      random_words(f.values("keys"), first, cols).bitwise_right_shift(8).bitwise_and(0xFFFFFF);
  f.write("out", f.in("out") + Exact::given(draws.to(at::kDouble) * 0x1p-23 - 1) *
                                   power(f.in("lengths") * static_cast<double>(cols), -0.5) *
                                   alpha);
}

inline void dropout_cases(Checker& c) {
  const Operand x = c.tokens(c.sizes.width);
  const Operand y = c.tokens(c.sizes.width);
  c.run<ops::Dropout>({.in = x, .keys = c.indices(INT32_MAX, 2), .addend = in_place(y), .out = y},
                      {0.3F, 17});
  c.run<ops::SplitKeys>({.keys = c.indices(INT32_MAX, 2), .out = c.indices(1, 6)}, {0, 17});
  const Operand lengths = c.indices(9);
  lengths.values.add_(1);
  c.run<ops::AddNoise>({.out = x, .keys = c.indices(INT32_MAX, 2), .lengths = lengths}, {5});
}

inline OpChecks dropout_checks() {
  return {{{ops::Dropout::kName, random_channels},
           {ops::SplitKeys::kName, random_channels},
           {ops::AddNoise::kName, add_noise}},
          dropout_cases};
}

}  // namespace trimtab::checks
