#include "ops/kinds/byte_state.h"

#include "kernels/aten/tensors.h"

namespace trimtab::aten {
namespace {

/// Some blocks, a row each, and two matrices of scratch like their values.
struct Blocks {
  at::Tensor values;
  at::Tensor codes;
  at::Tensor largest;
  at::Tensor first;
  at::Tensor second;
};

void for_blocks(const auto& call, const auto& body) {
  constexpr int64_t kBlock = ops::ByteState::kBlock;
  const auto in_rows = [&](Matrix flat, int64_t width) {
    flat.rows = flat.cols / width;
    flat.cols = flat.stride = width;
    return flat;
  };
  const Matrix values = in_rows(call.values, kBlock);
  for_row_blocks(call.scratch.first, values, [&](const auto& block) {
    const at::Tensor words = tensor(block(in_rows(call.words, ops::ByteState::kWords)));
    body(Blocks{tensor(block(values)), words.narrow(1, 0, kBlock / 4).view(at::kByte),
                words.narrow(1, kBlock / 4, 1).view(at::kFloat),
                tensor(call.scratch.first.matrix(words.size(0), kBlock)),
                tensor(call.scratch.second.matrix(words.size(0), kBlock))});
  });
}

void encode(const CallOf<ops::EncodeState>& call) {
  for_blocks(call, [&](const Blocks& own) {
    const at::Tensor largest = own.first.copy_(own.values).abs_().amax(1, /*keepdim=*/true);
    own.largest.copy_(largest);
    const at::Tensor root = own.first.div_(largest.masked_fill_(largest.eq(0), 1)).sqrt_();
    const at::Tensor sign = own.second.copy_(own.values).sign_();
    own.codes.copy_((call.attrs == ByteCode::Signed ? root.mul_(sign).mul_(127).add_(127)
                                                    : root.sqrt_().mul_(255).clamp_min_(sign))
                        .round_());
  });
}

void decode(const CallOf<ops::DecodeState>& call) {
  for_blocks(call, [&](const Blocks& own) {
    const at::Tensor x = own.values.copy_(own.codes);
    call.attrs == ByteCode::Signed ? x.sub_(127).div_(127) : x.square_().div_(255 * 255);
    x.mul_(own.first.copy_(x).abs_()).mul_(own.largest);
  });
}

}  // namespace

void add_byte_state_kernels(KernelSet& set) {
  set.add<ops::EncodeState>(encode);
  set.add<ops::DecodeState>(decode);
}

}  // namespace trimtab::aten
