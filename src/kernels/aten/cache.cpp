#include "ops/kinds/cache.h"

#include <ATen/ops/bmm.h>

#include "kernels/aten/tensors.h"

namespace trimtab::aten {
namespace {

void store_rows(const CallOf<ops::StoreRows>& call) {
  for_row_blocks(call.scratch.first, call.in, [&](const auto& block) {
    const at::Tensor rows =
        tensor(call.scratch.first.matrix(block(call.in).rows, call.in.cols, call.in.dtype));
    tensor(call.table)
        .index_copy_(0, tensor(block(call.index)).squeeze(1).to(at::kLong),
                     rows.copy_(tensor(block(call.in))));
  });
}

/// Calls body(token, its position, its state), which returns the token's result.
void for_tokens(const auto& call, const auto& body) {
  const at::Tensor positions = tensor(call.positions).cpu();
  const at::Tensor slots = tensor(call.slots).cpu();
  for (int64_t i = 0; i < call.out.rows; ++i) {
    const at::Tensor out = tensor(call.out.row_block(i, 1));
    const auto slot = slots[i].item<int64_t>();
    slot < 0
        ? out.zero_()
        : out.copy_(body(i, positions[i].item<int64_t>(), tensor(call.states.row_block(slot, 1)))
                        .view_as(out));
  }
}

void convolution_step(const CallOf<ops::ConvolutionStep>& call) {
  const int64_t channels = call.in.cols;
  const at::Tensor filters = tensor(call.weight).view({channels, -1});
  const int64_t taps = filters.size(1);
  for_tokens(call, [&](int64_t i, int64_t position, const at::Tensor& state) {
    const at::Tensor last = state.view({taps, channels});
    last[position % taps].copy_(tensor(call.in)[i]);
    at::Tensor sum = tensor(call.scratch.first.matrix(1, channels));
    call.bias ? sum.copy_(tensor(call.bias)) : sum.zero_();
    for (int64_t back = 0; back < taps && back <= position; ++back)
      sum.addcmul_(last[(position - back) % taps], filters.select(1, -1 - back));
    return sum;
  });
}

void delta_step(const CallOf<ops::DeltaStep>& call) {
  const int64_t heads = call.beta.cols;
  const int64_t key_dim = call.attrs.key_dim;
  const int64_t key_heads = call.k.cols / key_dim;
  for_tokens(call, [&](int64_t i, int64_t position, const at::Tensor& all) {
    const auto for_each_head = [&](const Matrix& keys) {
      return tensor(call.scratch.first.matrix(heads, key_dim))
          .view({key_heads, -1, key_dim})
          .copy_(tensor(keys)[i].view({key_heads, 1, key_dim}))
          .view({heads, 1, key_dim});
    };
    const at::Tensor state = all.view({heads, key_dim, -1});
    position == 0 ? state.zero_() : state.mul_(tensor(call.log_decay)[i].exp().view({heads, 1, 1}));
    const at::Tensor k = for_each_head(call.k);
    at::Tensor product = tensor(call.scratch.third.matrix(1, call.v.cols)).view({heads, 1, -1});
    const at::Tensor u = widened(call.v.row_block(i, 1), call.scratch.second).view_as(product);
    u.sub_(at::bmm_out(product, k, state)).mul_(tensor(call.beta)[i].view({heads, 1, 1}));
    state.addcmul_(k.transpose(1, 2), u);
    return at::Tensor(at::bmm_out(product, for_each_head(call.q), state));
  });
}

}  // namespace

void add_cache_kernels(KernelSet& set) {
  set.add<ops::StoreRows>(store_rows);
  set.add<ops::ConvolutionStep>(convolution_step);
  set.add<ops::DeltaStep>(delta_step);
}

}  // namespace trimtab::aten
