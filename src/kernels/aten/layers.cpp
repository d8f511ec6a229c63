// The ops that work on each token by itself.

#include <ATen/ops/arange.h>

#include "kernels/aten/gates.h"
#include "kernels/norm.h"
#include "ops/kinds/activation.h"
#include "ops/kinds/heads.h"
#include "ops/kinds/rope.h"
#include "ops/kinds/scale.h"
#include "ops/kinds/transpose_heads.h"

namespace trimtab::aten {
namespace {

void residual(const CallOf<ops::Residual>& call) {
  for_row_blocks(call.scratch.first, call.x, [&](const auto& block) {
    const at::Tensor sum = widened(block(call.x), call.scratch.first);
    if (call.bias) sum.add_(tensor(call.bias));
    if (call.addend) sum.add_(widened(block(call.addend), call.scratch.second));
    tensor(block(call.x)).copy_(sum);
  });
}

/// As [tokens, heads, width].
at::Tensor in_heads(const at::Tensor& tokens, int64_t width) {
  return tokens.unflatten(1, {-1, width});
}

at::Tensor head_means(const at::Tensor& heads) { return heads.mean(2, /*keepdim=*/true); }

at::Tensor centre(const at::Tensor& heads) { return heads.sub_(head_means(heads)); }

/// All three norms. But for HeadNorm, a token is one head.
void norm(const CallOf<ops::RmsNorm>& call, const Matrix& bias) {
  for_row_blocks(call.scratch.first, call.x, [&](const auto& block) {
    const auto input = [&] {
      const at::Tensor heads =
          in_heads(widened(block(call.x), call.scratch.first), call.weight.cols);
      return bias ? centre(heads) : heads;
    };
    const at::Tensor r = in_heads(tensor(block(call.rstd)), 1);
    r.copy_(head_means(input().square_()).add_(call.attrs.epsilon).rsqrt_());
    const at::Tensor result = input().mul_(r).mul_(tensor(call.weight));
    if (bias) result.add_(tensor(bias));
    tensor(block(call.y)).copy_(result.flatten(1));
  });
}

void rms_norm(const CallOf<ops::RmsNorm>& call) { norm(call, {}); }

void layer_norm(const CallOf<ops::LayerNorm>& call) { norm(norm_part(call), call.bias); }

void residual_norm(const CallOf<ops::ResidualNorm>& call) {
  residual(residual_part(call));
  rms_norm(norm_part(call));
}

template <bool kCentred>
void norm_backward(const CallOf<ops::RmsNormBackward>& call) {
  const ops::Blocks<Scratch>& room = call.scratch.blocks;
  for_row_blocks(room.first, call.x, [&](const auto& block) {
    const auto heads = [&](const Matrix& matrix, const Scratch& part) {
      return in_heads(widened(block(matrix), part), call.weight.cols);
    };
    const at::Tensor r = in_heads(tensor(block(call.rstd)), 1);
    const at::Tensor unit =
        (kCentred ? centre(heads(call.x, room.first)) : heads(call.x, room.first)).mul_(r);
    if (call.dweight)
      tensor(call.dweight)
          .add_(consume_column_sums(heads(call.dy, room.second).mul_(unit).flatten(0, 1)));
    const at::Tensor along =
        head_means(heads(call.dy, room.second).mul_(unit).mul_(tensor(call.weight)));
    const at::Tensor result = heads(call.dy, room.second).mul_(tensor(call.weight));
    if (kCentred) centre(result);
    result.addcmul_(unit, along, -1).mul_(r);
    if (call.addend) result.add_(heads(call.addend, room.first));
    tensor(block(call.dx)).copy_(result.flatten(1));
  });
}

void transpose_heads(const CallOf<ops::TransposeHeads>& call) {
  const auto [outer, head_dim] = call.attrs;
  tensor(call.out)
      .unflatten(1, {-1, outer, head_dim})
      .copy_(tensor(call.in).unflatten(1, {outer, -1, head_dim}).transpose(1, 2));
}

void add_heads(const CallOf<ops::AddHeads>& call) {
  const auto [heads, channels, from, to] = call.attrs;
  const Matrix like = call.in.block(0, call.in.rows, 0, heads * channels);
  for_row_blocks(call.scratch.first, like, [&](const auto& block) {
    const int64_t rows = block(like).rows;
    const auto side_of = [&](const Matrix& x, const AddHeadsAttrs::Side& side, int64_t count) {
      return tensor(block(x)).as_strided({count, rows, channels},
                                         {side.head_step, x.stride, side.step}, side.first);
    };
    const auto copy = [&](const at::Tensor& x, const Scratch& part) {
      return tensor(part.matrix(x.size(0), rows * channels)).view(x.sizes()).copy_(x);
    };
    const at::Tensor terms = copy(side_of(call.in, from, heads), call.scratch.first);
    const at::Tensor out = side_of(call.out, to, to.head_step == 0 ? 1 : heads);
    out.copy_(copy(out, call.scratch.second)
                  .add_(to.head_step == 0 ? consume_column_sums(terms) : terms));
  });
}

/// How far each head's sink lies above its logsumexp.
at::Tensor sink_above(const Matrix& sinks, const Matrix& logsumexp, const Scratch& part) {
  return widened(logsumexp, part).neg_().add_(tensor(sinks));
}

void sinks(const CallOf<ops::Sinks>& call) {
  for_row_blocks(call.scratch.first, call.out, [&](const auto& block) {
    const Matrix total = block(call.logsumexp);
    const at::Tensor out = widened(block(call.out), call.scratch.first);
    out.unflatten(1, {total.cols, -1})
        .mul_(sink_above(call.sinks, total, call.scratch.second).neg_().sigmoid_().unsqueeze(2));
    tensor(block(call.out)).copy_(out);
    const at::Tensor more =
        sink_above(call.sinks, total, call.scratch.first).abs_().neg_().exp_().log1p_();
    tensor(total).add_(more.add_(sink_above(call.sinks, total, call.scratch.second).clamp_min_(0)));
  });
}

void sinks_gradient(const CallOf<ops::SinksGradient>& call) {
  for_row_blocks(call.scratch.first, call.out, [&](const auto& block) {
    const at::Tensor terms = widened(block(call.out), call.scratch.first)
                                 .mul_(widened(block(call.dout), call.scratch.second))
                                 .unflatten(1, {call.sinks.cols, -1});
    terms.mul_(
        sink_above(call.sinks, block(call.logsumexp), call.scratch.second).exp_().unsqueeze(2));
    tensor(call.dsinks).sub_(consume_column_sums(terms).sum(2));
  });
}

void rope_table(const CallOf<ops::RopeTable>& call) {
  if (call.table.rows == 0) return;
  const auto& [frequencies, scale, context, long_frequencies, growth] = call.attrs;
  const at::Tensor positions = tensor(call.positions);
  const at::Tensor angles = tensor(call.table).copy_(positions).unflatten(1, {2, -1});
  at::Tensor of_long;  // the positions of long rows, among zeros
  if (!long_frequencies.empty()) {
    const at::Tensor is_long = tensor(call.lengths).gt(context);
    of_long = positions.to(at::kFloat).masked_fill_(is_long.logical_not(), 0);
    tensor(call.table).masked_fill_(is_long, 0);
  }
  // As scalars, the frequencies reach a GPU without a copy that the host would wait for.
  for (std::size_t j = 0; j < frequencies.size(); ++j) {
    const at::Tensor pair = angles.select(2, static_cast<int64_t>(j)).mul_(frequencies[j]);
    if (of_long.defined()) pair.add_(of_long, long_frequencies[j]);
  }
  angles.select(1, 0).cos_();
  angles.select(1, 1).sin_();
  if (scale != 1) angles.mul_(scale);
  if (growth == 0) return;
  tensor(call.table)
      .mul_(positions.div(context, "floor").to(at::kFloat).log1p_().mul_(growth).add_(1));
}

void rope(const CallOf<ops::Rope>& call) {
  const int sign = call.attrs.inverse ? -1 : 1;
  const int64_t head_dim = std::max(call.attrs.head_dim, call.table.cols);
  for_row_blocks(call.scratch.first, call.x, [&](const auto& block) {
    const auto halves = [&](const at::Tensor& tokens) {
      return in_heads(tokens, head_dim).narrow(2, 0, call.table.cols).chunk(2, 2);
    };
    const at::Tensor rotated = widened(block(call.x), call.scratch.second);
    const auto in = halves(widened(block(call.x), call.scratch.first));
    const auto out = halves(rotated);
    const auto cos_sin = in_heads(tensor(block(call.table)), call.table.cols).chunk(2, 2);
    out[0].mul_(cos_sin[0]).addcmul_(in[1], cos_sin[1], -sign);
    out[1].mul_(cos_sin[0]).addcmul_(in[0], cos_sin[1], sign);
    tensor(block(call.x)).copy_(rotated);
  });
}

void scale(const CallOf<ops::Scale>& call) {
  for_row_blocks(call.scratch.first, call.in, [&](const auto& block) {
    const at::Tensor y = widened(block(call.in), call.scratch.first).mul_(call.attrs.scale);
    if (call.factor) y.mul_(tensor(call.factor.rows > 1 ? block(call.factor) : call.factor));
    if (call.attrs.shift != 0) y.add_(call.attrs.shift);
    if (call.addend) y.add_(widened(block(call.addend), call.scratch.second));
    tensor(block(call.out)).copy_(y);
  });
}

void activate(const CallOf<ops::Activate>& call) {
  const Activation function = call.attrs.function;
  for_row_blocks(call.scratch.first, call.in, [&](const auto& block) {
    const at::Tensor x = widened(block(call.in), call.scratch.second);
    const at::Tensor y = gate_of(function, widened(block(call.in), call.scratch.first), x);
    if (function != Activation::Sigmoid) y.mul_(x);
    if (call.up) y.mul_(widened(block(call.up), call.scratch.second));
    tensor(block(call.out)).copy_(y);
  });
}

void activate_backward(const CallOf<ops::ActivateBackward>& call) {
  const Activation function = call.attrs.function;
  for_row_blocks(call.scratch.first, call.in, [&](const auto& block) {
    const at::Tensor x = widened(block(call.in), call.scratch.second);
    const at::Tensor y = gate_of(function, widened(block(call.in), call.scratch.first), x);
    const at::Tensor slope = slope_of(function, widened(block(call.in), call.scratch.third), y);
    if (function != Activation::Sigmoid) {
      slope.mul_(x).add_(y);
      y.mul_(x);
    }
    if (call.up) slope.mul_(widened(block(call.up), call.scratch.second));
    const at::Tensor d = widened(block(call.dout), call.scratch.second);
    tensor(block(call.din)).copy_(slope.mul_(d));
    if (call.dup) tensor(block(call.dup)).copy_(y.mul_(d));
  });
}

}  // namespace

void add_layer_kernels(KernelSet& set) {
  set.add<ops::Residual>(residual);
  set.add<ops::RmsNorm>(rms_norm);
  set.add<ops::HeadNorm>(rms_norm);
  set.add<ops::LayerNorm>(layer_norm);
  set.add<ops::ResidualNorm>(residual_norm);
  set.add<ops::RmsNormBackward>(norm_backward<false>);
  set.add<ops::HeadNormBackward>(norm_backward<false>);
  set.add<ops::LayerNormBackward>(norm_backward<true>);
  set.add<ops::TransposeHeads>(transpose_heads);
  set.add<ops::AddHeads>(add_heads);
  set.add<ops::Sinks>(sinks);
  set.add<ops::SinksGradient>(sinks_gradient);
  set.add<ops::RopeTable>(rope_table);
  set.add<ops::Rope>(rope);
  set.add<ops::Scale>(scale);
  set.add<ops::Activate>(activate);
  set.add<ops::ActivateBackward>(activate_backward);
}

}  // namespace trimtab::aten
