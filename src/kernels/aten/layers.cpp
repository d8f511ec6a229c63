// The ops that work on each token by itself.

#include <ATen/ops/mul.h>

#include "kernels/aten/tensors.h"
#include "kernels/gelu.h"

namespace trimtab::aten {
namespace {

void residual(const Call& call) {
  const auto [x, bias, addend] = call.operands<3>();
  for_row_blocks(call, x, [&](const auto& block) {
    const at::Tensor sum = widened(block(x), call.scratch[0]);
    if (bias) sum.add_(tensor(bias));
    if (addend) sum.add_(widened(block(addend), call.scratch[1]));
    tensor(block(x)).copy_(sum);
  });
}

/// As [tokens, heads, width].
at::Tensor in_heads(const at::Tensor& tokens, int64_t width) {
  return tokens.unflatten(1, {-1, width});
}

at::Tensor head_means(const at::Tensor& heads) { return heads.mean(2, /*keepdim=*/true); }

at::Tensor centre(const at::Tensor& heads) { return heads.sub_(head_means(heads)); }

/// All three norms. But for HeadNorm, a token is one head.
void norm(const Call& call) {
  const auto [x, weight, y, rstd, bias] = call.operands<5>();
  for_row_blocks(call, x, [&](const auto& block) {
    const auto input = [&] {
      const at::Tensor heads = in_heads(widened(block(x), call.scratch[0]), weight.cols);
      return bias ? centre(heads) : heads;
    };
    const at::Tensor r = in_heads(tensor(block(rstd)), 1);
    r.copy_(head_means(input().square_()).add_(call.attrs<NormAttrs>().epsilon).rsqrt_());
    const at::Tensor result = input().mul_(r).mul_(tensor(weight));
    if (bias) result.add_(tensor(bias));
    tensor(block(y)).copy_(result.flatten(1));
  });
}

void residual_norm(const Call& call) {
  const auto [x, bias, addend, weight, y, rstd] = call.operands<6>();
  residual(call);
  norm(call.with({x, weight, y, rstd}));
}

void norm_backward(const Call& call) {
  const auto [dy, x, weight, rstd, addend, dx, dweight] = call.operands<7>();
  const bool centred = call.op.kind == OpKind::LayerNormBackward;
  for_row_blocks(call, x, [&](const auto& block) {
    const auto heads = [&](const Matrix& matrix, std::size_t part) {
      return in_heads(widened(block(matrix), call.scratch[part]), weight.cols);
    };
    const at::Tensor r = in_heads(tensor(block(rstd)), 1);
    const at::Tensor unit = (centred ? centre(heads(x, 0)) : heads(x, 0)).mul_(r);
    if (dweight) tensor(dweight).add_(consume_column_sums(heads(dy, 1).mul_(unit).flatten(0, 1)));
    const at::Tensor along = head_means(heads(dy, 1).mul_(unit).mul_(tensor(weight)));
    const at::Tensor result = heads(dy, 1).mul_(tensor(weight));
    if (centred) centre(result);
    result.addcmul_(unit, along, -1).mul_(r);
    if (addend) result.add_(heads(addend, 0));
    tensor(block(dx)).copy_(result.flatten(1));
  });
}

void head_norm_backward(const Call& call) {
  const auto [dy, x, weight, rstd, dx, dweight] = call.operands<6>();
  norm_backward(call.with({dy, x, weight, rstd, {}, dx, dweight}));
}

void transpose_heads(const Call& call) {
  const auto [in, out] = call.operands<2>();
  const auto [outer, head_dim] = call.attrs<TransposeHeadsAttrs>();
  tensor(out)
      .unflatten(1, {-1, outer, head_dim})
      .copy_(tensor(in).unflatten(1, {outer, -1, head_dim}).transpose(1, 2));
}

void rope_table(const Call& call) {
  const auto [positions, table] = call.operands<2>();
  const auto& [frequencies, scale] = call.attrs<RopeTableAttrs>();
  const at::Tensor angles = tensor(table).copy_(tensor(positions)).unflatten(1, {2, -1});
  // As scalars, the frequencies reach a GPU without a copy that the host would wait for.
  for (int64_t j = 0; const float frequency : frequencies) angles.select(2, j++).mul_(frequency);
  angles.select(1, 0).cos_();
  angles.select(1, 1).sin_();
  if (scale != 1) angles.mul_(scale);
}

void rope(const Call& call) {
  const auto [x, table] = call.operands<2>();
  const int sign = call.attrs<RopeAttrs>().inverse ? -1 : 1;
  const int64_t head_dim = std::max(call.attrs<RopeAttrs>().head_dim, table.cols);
  for_row_blocks(call, x, [&](const auto& block) {
    const auto halves = [&](const at::Tensor& tokens) {
      return in_heads(tokens, head_dim).narrow(2, 0, table.cols).chunk(2, 2);
    };
    const at::Tensor rotated = widened(block(x), call.scratch[1]);
    const auto in = halves(widened(block(x), call.scratch[0]));
    const auto out = halves(rotated);
    const auto cos_sin = in_heads(tensor(block(table)), table.cols).chunk(2, 2);
    out[0].mul_(cos_sin[0]).addcmul_(in[1], cos_sin[1], -sign);
    out[1].mul_(cos_sin[0]).addcmul_(in[0], cos_sin[1], sign);
    tensor(block(x)).copy_(rotated);
  });
}

Matrix half_of(const Matrix& gate_up, int64_t which) {
  return gate_up.block(0, gate_up.rows, which * gate_up.cols / 2, gate_up.cols / 2);
}

void swiglu(const Call& call) {
  const auto [gate_up, out] = call.operands<2>();
  for_row_blocks(call, out, [&](const auto& block) {
    const Matrix gate = half_of(block(gate_up), 0);
    const at::Tensor silu =
        widened(gate, call.scratch[0]).sigmoid_().mul_(widened(gate, call.scratch[1]));
    tensor(block(out)).copy_(silu.mul_(widened(half_of(block(gate_up), 1), call.scratch[1])));
  });
}

void swiglu_backward(const Call& call) {
  const auto [gate_up, dout] = call.operands<2>();
  for_row_blocks(call, dout, [&](const auto& block) {
    const Matrix gate = half_of(block(gate_up), 0);
    const Matrix up = half_of(block(gate_up), 1);
    const at::Tensor sigmoid = widened(gate, call.scratch[0]).sigmoid_();
    const at::Tensor silu = widened(gate, call.scratch[1]).mul_(sigmoid);
    const at::Tensor d = widened(block(dout), call.scratch[2]);
    const at::Tensor dgate = widened(up, call.scratch[3]).mul_(d);
    tensor(up).copy_(d.mul_(silu));
    // silu' = sigmoid + silu (1 - sigmoid)
    tensor(gate).copy_(dgate.mul_(silu.addcmul_(silu, sigmoid, -1).add_(sigmoid)));
  });
}

/// The factor that GELU puts on `x`, in the first scratch part.
at::Tensor gelu_gate(const Call& call, const Matrix& in, const at::Tensor& x) {
  const at::Tensor gate = widened(in, call.scratch[0]);
  if (!call.attrs<GeluAttrs>().by_tanh) return gate.mul_(gelu::kErfScale).erf_().add_(1).mul_(0.5);
  return gate.square_().mul_(gelu::kCubic).add_(gelu::kLinear).mul_(x).sigmoid_();
}

void apply_gelu(const Call& call) {
  const auto [in, out] = call.operands<2>();
  for_row_blocks(call, in, [&](const auto& block) {
    const at::Tensor x = widened(block(in), call.scratch[1]);
    tensor(block(out)).copy_(gelu_gate(call, block(in), x).mul_(x));
  });
}

void gelu_backward(const Call& call) {
  const auto [in, dout] = call.operands<2>();
  for_row_blocks(call, in, [&](const auto& block) {
    const at::Tensor x = widened(block(in), call.scratch[1]);
    const at::Tensor gate = gelu_gate(call, block(in), x);
    const at::Tensor slope = widened(block(in), call.scratch[2]).square_();  // of the gate
    if (call.attrs<GeluAttrs>().by_tanh) {
      slope.mul_(3 * gelu::kCubic).add_(gelu::kLinear).mul_(gate).addcmul_(slope, gate, -1);
    } else {
      slope.mul_(-0.5).exp_().mul_(gelu::kPeakDensity);
    }
    gate.addcmul_(x, slope);
    tensor(block(in)).copy_(gate.mul_(widened(block(dout), call.scratch[1])));
  });
}

}  // namespace

void add_layer_kernels(KernelSet& set) {
  set[OpKind::Residual] = residual;
  set[OpKind::RmsNorm] = set[OpKind::HeadNorm] = set[OpKind::LayerNorm] = norm;
  set[OpKind::ResidualNorm] = residual_norm;
  set[OpKind::RmsNormBackward] = set[OpKind::LayerNormBackward] = norm_backward;
  set[OpKind::HeadNormBackward] = head_norm_backward;
  set[OpKind::TransposeHeads] = transpose_heads;
  set[OpKind::RopeTable] = rope_table;
  set[OpKind::Rope] = rope;
  set[OpKind::SwiGlu] = swiglu;
  set[OpKind::SwiGluBackward] = swiglu_backward;
  set[OpKind::Gelu] = apply_gelu;
  set[OpKind::GeluBackward] = gelu_backward;
}

}  // namespace trimtab::aten
