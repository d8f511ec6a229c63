#pragma once

#include <ATen/TensorOperators.h>
#include <ATen/ops/cat.h>

#include "kernels/check/catalog.h"
#include "ops/kinds/byte_state.h"

namespace trimtab::checks {

/// What codes, whole or not, stand for in a block whose largest is 1.
inline Exact byte_level(const at::Tensor& codes, ByteCode code) {
  const Exact root = code == ByteCode::Positive
                         ? Exact::given(codes.square()) / Exact::constant(255 * 255)
                         : Exact::given((codes - 127).abs()) / Exact::constant(127);
  const Exact level = root * root;
  level.variance.addcmul_(root.value.square(), root.variance, 2);  // both factors have one error
  return code == ByteCode::Positive ? level : level * Exact::given((codes - 127).sign());
}

inline void byte_state(Formula& f) {
  constexpr int64_t kBlock = ops::ByteState::kBlock;
  const auto code = f.attrs<ByteCode>();
  if (f.is<ops::DecodeState>()) {
    const at::Tensor words = f.values("words").view({-1, ops::ByteState::kWords});
    f.write("values",
            byte_level(words.narrow(1, 0, kBlock / 4).view(at::kByte).to(at::kDouble), code) *
                Exact::given(words.narrow(1, kBlock / 4, 1).view(at::kFloat)));
    return;
  }
  const at::Tensor values = f.values("values").view({-1, kBlock});
  const at::Tensor largest = values.abs().amax(1, /*keepdim=*/true);
  const at::Tensor shares = (values.to(at::kDouble) / largest).nan_to_num();
  const at::Tensor codes = code == ByteCode::Signed
                               ? shares.abs().sqrt() * shares.sign() * 127 + 127
                               : (shares.pow(0.25) * 255).clamp_min(shares.sign());
  f.write("words", Exact::given(at::cat(
                       {codes.round().to(at::kByte).view(at::kInt), largest.view(at::kInt)}, 1)));
}

/// The values lie well off the midpoints between levels, where rounding would decide their codes.
inline void byte_state_cases(Checker& c) {
  constexpr int64_t kBlock = ops::ByteState::kBlock;
  const int64_t blocks = 2 + c.sizes.tokens * c.sizes.width / kBlock;
  for (const ByteCode code : {ByteCode::Signed, ByteCode::Positive}) {
    const at::Tensor codes =
        c.fixed(blocks, kBlock).values.uniform_(0, 253, c.random).floor_() + 0.3;
    codes.select(1, 5).fill_(code == ByteCode::Signed ? 254 : 255);
    const at::Tensor largest = c.fixed(blocks, 1).values.abs_();
    largest[1].zero_();
    const Operand values{(byte_level(codes, code).value * largest).to(at::kFloat).view({1, -1})};
    Operand words{codes.new_zeros({1, blocks * ops::ByteState::kWords}, at::kInt), DType::I32};
    words.values = c.run<ops::EncodeState>({.values = values, .words = words}, code).words;
    c.run<ops::DecodeState>({.words = words, .values = values}, code);
  }
}

inline OpChecks byte_state_checks() {
  return {{{ops::EncodeState::kName, byte_state}, {ops::DecodeState::kName, byte_state}},
          byte_state_cases};
}

}  // namespace trimtab::checks
