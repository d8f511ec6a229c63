#include "ops/kinds/dora.h"

#include "kernels/aten/tensors.h"

namespace trimtab::aten {
namespace {

void dora_gains(const CallOf<ops::DoraGains>& call) {
  const at::Tensor terms =
      widened(call.products, call.scratch.first).mul_(widened(call.b, call.scratch.second).t());
  const at::Tensor lengths = consume_column_sums(terms)
                                 .mul_(2 * call.attrs.scale)
                                 .add_(tensor(call.squares))
                                 .clamp_min_(ops::DoraGains::kLeastSquare)
                                 .sqrt_();
  tensor(call.gains).copy_(tensor(call.magnitude)).div_(lengths);
  tensor(call.inverse_lengths).copy_(lengths.reciprocal_());
}

void scale_columns(const CallOf<ops::ScaleColumns>& call) {
  for_row_blocks(call.scratch.first, call.in, [&](const auto& block) {
    const at::Tensor y = widened(block(call.in), call.scratch.first)
                             .mul_(widened(call.gains, call.scratch.second).add_(call.attrs.shift));
    if (call.addend) y.add_(widened(block(call.addend), call.scratch.second));
    tensor(block(call.out)).copy_(y);
  });
}

void magnitude_gradient(const CallOf<ops::MagnitudeGradient>& call) {
  for_row_blocks(call.scratch.first, call.z, [&](const auto& block) {
    const at::Tensor terms = widened(block(call.z), call.scratch.first)
                                 .mul_(widened(block(call.dy), call.scratch.second));
    tensor(call.dmagnitude).addcmul_(consume_column_sums(terms), tensor(call.inverse_lengths));
  });
}

}  // namespace

void add_dora_kernels(KernelSet& set) {
  set.add<ops::DoraGains>(dora_gains);
  set.add<ops::ScaleColumns>(scale_columns);
  set.add<ops::MagnitudeGradient>(magnitude_gradient);
}

}  // namespace trimtab::aten
