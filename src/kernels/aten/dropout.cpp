#include "kernels/aten/dropout.h"

#include <ATen/ops/arange.h>

#include "core/random.h"
#include "kernels/aten/tensors.h"
#include "ops/kinds/dropout.h"

namespace trimtab::aten {
namespace {

std::int32_t as_signed(std::uint32_t bits) { return static_cast<std::int32_t>(bits); }

/// ATen has no unsigned shift, so the sign's bits are masked away.
at::Tensor shifted(const at::Tensor& x, unsigned bits, const at::Tensor& room) {
  return room.copy_(x)
      .bitwise_right_shift_(static_cast<int>(bits))
      .bitwise_and_(as_signed(~0U >> bits));
}

/// Replaces channels by their dropout::word. A key lies along the last dimension of `keys`.
at::Tensor words(const at::Tensor& x, const at::Tensor& keys, const at::Tensor& room) {
  x.mul_(as_signed(dropout::kSpread))
      .add_(keys.narrow(-1, 0, 1))
      .bitwise_xor_(keys.narrow(-1, 1, 1));
  x.bitwise_xor_(shifted(x, 16, room)).mul_(as_signed(dropout::kFirstMultiplier));
  return x.bitwise_xor_(shifted(x, 13, room)).mul_(as_signed(dropout::kSecondMultiplier));
}

at::Tensor integers(const Scratch& scratch, const Matrix& like) {
  return tensor(scratch.matrix(like.rows, like.cols, DType::I32));
}

/// Fills each row with the op's channels.
at::Tensor channels(const auto& attrs, const at::Tensor& x) {
  return x.copy_(at::arange(x.size(1), x.options())).add_(as_signed(attrs.first_channel));
}

void split_keys(const CallOf<ops::SplitKeys>& call) {
  for_row_blocks(call.scratch.first, call.out, [&](const auto& block) {
    words(channels(call.attrs, tensor(block(call.out))), tensor(block(call.keys)),
          integers(call.scratch.first, block(call.out)));
  });
}

void add_noise(const CallOf<ops::AddNoise>& call) {
  for_row_blocks(call.scratch.first, call.out, [&](const auto& block) {
    const at::Tensor x = channels(call.attrs, integers(call.scratch.first, block(call.out)));
    const at::Tensor room = integers(call.scratch.second, block(call.out));
    const at::Tensor draws = shifted(words(x, tensor(block(call.keys)), room), 8, room);
    const at::Tensor bounds = tensor(block(call.lengths))
                                  .to(at::kFloat)
                                  .mul_(call.out.cols)
                                  .rsqrt_()
                                  .mul_(call.attrs.alpha);
    const at::Tensor noise = x.view(at::kFloat).copy_(draws).mul_(0x1p-23).sub_(1).mul_(bounds);
    tensor(block(call.out)).copy_(noise.add_(widened(block(call.out), call.scratch.second)));
  });
}

}  // namespace

at::Tensor mask_of(const at::Tensor& x, const at::Tensor& keys, float probability,
                   const at::Tensor& room) {
  const at::Tensor draws = shifted(words(x, keys, room), 8, room);
  return x.view(at::kFloat)
      .copy_(draws)
      .ge_(dropout::threshold(probability))
      .mul_(1 / (1 - probability));
}

void apply_dropout(const CallOf<ops::Dropout>& call) {
  for_row_blocks(call.scratch.first, call.in, [&](const auto& block) {
    const at::Tensor y = mask_of(channels(call.attrs, integers(call.scratch.first, block(call.in))),
                                 tensor(block(call.keys)), call.attrs.probability,
                                 integers(call.scratch.second, block(call.in)));
    y.mul_(widened(block(call.in), call.scratch.second));
    if (call.addend) y.add_(widened(block(call.addend), call.scratch.second));
    tensor(block(call.out)).copy_(y);
  });
}

void add_dropout_kernels(KernelSet& set) {
  set.add<ops::Dropout>(apply_dropout);
  set.add<ops::SplitKeys>(split_keys);
  set.add<ops::AddNoise>(add_noise);
}

}  // namespace trimtab::aten
