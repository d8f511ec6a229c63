// The ops that work on each token by itself.

#include <ATen/ops/mul.h>

#include "kernels/aten/tensors.h"
#include "kernels/gelu.h"
#include "kernels/norm.h"
#include "ops/kinds/gelu.h"
#include "ops/kinds/rope.h"
#include "ops/kinds/swiglu.h"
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

void rope_table(const CallOf<ops::RopeTable>& call) {
  const auto& [frequencies, scale] = call.attrs;
  const at::Tensor angles = tensor(call.table).copy_(tensor(call.positions)).unflatten(1, {2, -1});
  // As scalars, the frequencies reach a GPU without a copy that the host would wait for.
  for (int64_t j = 0; const float frequency : frequencies) angles.select(2, j++).mul_(frequency);
  angles.select(1, 0).cos_();
  angles.select(1, 1).sin_();
  if (scale != 1) angles.mul_(scale);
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

Matrix half_of(const Matrix& gate_up, int64_t which) {
  return gate_up.block(0, gate_up.rows, which * gate_up.cols / 2, gate_up.cols / 2);
}

void swiglu(const CallOf<ops::SwiGlu>& call) {
  for_row_blocks(call.scratch.first, call.out, [&](const auto& block) {
    const Matrix gate = half_of(block(call.gate_up), 0);
    const at::Tensor silu =
        widened(gate, call.scratch.first).sigmoid_().mul_(widened(gate, call.scratch.second));
    tensor(block(call.out))
        .copy_(silu.mul_(widened(half_of(block(call.gate_up), 1), call.scratch.second)));
  });
}

void swiglu_backward(const CallOf<ops::SwiGluBackward>& call) {
  for_row_blocks(call.scratch.first, call.dout, [&](const auto& block) {
    const Matrix gate = half_of(block(call.gate_up), 0);
    const Matrix up = half_of(block(call.gate_up), 1);
    const at::Tensor sigmoid = widened(gate, call.scratch.first).sigmoid_();
    const at::Tensor silu = widened(gate, call.scratch.second).mul_(sigmoid);
    const at::Tensor d = widened(block(call.dout), call.scratch.third);
    const at::Tensor dgate = widened(up, call.scratch.fourth).mul_(d);
    tensor(up).copy_(d.mul_(silu));
    // silu' = sigmoid + silu (1 - sigmoid)
    tensor(gate).copy_(dgate.mul_(silu.addcmul_(silu, sigmoid, -1).add_(sigmoid)));
  });
}

/// The factor that GELU puts on `x`, in the first scratch part.
at::Tensor gelu_gate(const auto& call, const Matrix& in, const at::Tensor& x) {
  const at::Tensor gate = widened(in, call.scratch.first);
  if (!call.attrs.by_tanh) return gate.mul_(gelu::kErfScale).erf_().add_(1).mul_(0.5);
  return gate.square_().mul_(gelu::kCubic).add_(gelu::kLinear).mul_(x).sigmoid_();
}

void apply_gelu(const CallOf<ops::Gelu>& call) {
  for_row_blocks(call.scratch.first, call.in, [&](const auto& block) {
    const at::Tensor x = widened(block(call.in), call.scratch.second);
    tensor(block(call.out)).copy_(gelu_gate(call, block(call.in), x).mul_(x));
  });
}

void gelu_backward(const CallOf<ops::GeluBackward>& call) {
  for_row_blocks(call.scratch.first, call.in, [&](const auto& block) {
    const at::Tensor x = widened(block(call.in), call.scratch.second);
    const at::Tensor gate = gelu_gate(call, block(call.in), x);
    const at::Tensor slope = widened(block(call.in), call.scratch.third).square_();  // of the gate
    if (call.attrs.by_tanh) {
      slope.mul_(3 * gelu::kCubic).add_(gelu::kLinear).mul_(gate).addcmul_(slope, gate, -1);
    } else {
      slope.mul_(-0.5).exp_().mul_(gelu::kPeakDensity);
    }
    gate.addcmul_(x, slope);
    tensor(block(call.in)).copy_(gate.mul_(widened(block(call.dout), call.scratch.second)));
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
  set.add<ops::RopeTable>(rope_table);
  set.add<ops::Rope>(rope);
  set.add<ops::SwiGlu>(swiglu);
  set.add<ops::SwiGluBackward>(swiglu_backward);
  set.add<ops::Gelu>(apply_gelu);
  set.add<ops::GeluBackward>(gelu_backward);
}

}  // namespace trimtab::aten
