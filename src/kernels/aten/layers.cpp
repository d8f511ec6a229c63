// The ops that work on each token by itself.

#include <ATen/ops/arange.h>
#include <ATen/ops/mul.h>

#include "core/random.h"
#include "kernels/aten/tensors.h"

namespace trimtab::aten {
namespace {

std::int32_t as_signed(std::uint32_t bits) { return static_cast<std::int32_t>(bits); }

/// dropout::draw on tensors. ATen has no unsigned shift, so the sign's bits are masked away.
at::Tensor draws(const Call& call, const Matrix& keys, int64_t cols) {
  const at::Tensor x = tensor(call.scratch[0].matrix(keys.rows, cols, DType::I32));
  const at::Tensor shifted = tensor(call.scratch[1].matrix(keys.rows, cols, DType::I32));
  const auto shift = [&](unsigned bits) {
    return shifted.copy_(x)
        .bitwise_right_shift_(static_cast<int>(bits))
        .bitwise_and_(as_signed(~0U >> bits));
  };
  x.copy_(at::arange(cols, x.options())).add_(as_signed(call.attrs<DropoutAttrs>().first_channel));
  x.mul_(as_signed(dropout::kSpread))
      .add_(tensor(keys).narrow(1, 0, 1))
      .bitwise_xor_(tensor(keys).narrow(1, 1, 1));
  x.bitwise_xor_(shift(16)).mul_(as_signed(dropout::kFirstMultiplier));
  x.bitwise_xor_(shift(13)).mul_(as_signed(dropout::kSecondMultiplier));
  return shift(8);
}

void apply_dropout(const Call& call) {
  const auto [in, keys, addend, out] = call.operands<4>();
  const float probability = call.attrs<DropoutAttrs>().probability;
  for_row_blocks(call, in, [&](const auto& block) {
    const at::Tensor drawn = draws(call, block(keys), in.cols);
    const at::Tensor y = tensor(call.scratch[0].matrix(block(in).rows, in.cols)).copy_(drawn);
    y.ge_(dropout::threshold(probability))
        .mul_(1 / (1 - probability))
        .mul_(widened(block(in), call.scratch[1]));
    if (addend) y.add_(widened(block(addend), call.scratch[1]));
    tensor(block(out)).copy_(y);
  });
}

void residual(const Call& call) {
  const auto [x, bias, addend] = call.operands<3>();
  for_row_blocks(call, x, [&](const auto& block) {
    const at::Tensor sum = widened(block(x), call.scratch[0]);
    if (bias) sum.add_(tensor(bias));
    if (addend) sum.add_(widened(block(addend), call.scratch[1]));
    tensor(block(x)).copy_(sum);
  });
}

void rms_norm(const Call& call) {
  const auto [x, weight, y, rstd] = call.operands<4>();
  for_row_blocks(call, x, [&](const auto& block) {
    const at::Tensor mean_square =
        widened(block(x), call.scratch[0]).square_().mean(1, /*keepdim=*/true);
    const at::Tensor r =
        tensor(block(rstd)).copy_(mean_square.add_(call.attrs<NormAttrs>().epsilon).rsqrt_());
    tensor(block(y)).copy_(widened(block(x), call.scratch[0]).mul_(r).mul_(tensor(weight)));
  });
}

void residual_norm(const Call& call) {
  const auto [x, bias, addend, weight, y, rstd] = call.operands<6>();
  residual(call);
  rms_norm(call.with({x, weight, y, rstd}));
}

void rms_norm_backward(const Call& call) {
  const auto [dy, x, weight, rstd, addend, dx, dweight] = call.operands<7>();
  for_row_blocks(call, x, [&](const auto& block) {
    const at::Tensor r = tensor(block(rstd));
    const at::Tensor unit = widened(block(x), call.scratch[0]).mul_(r);
    const at::Tensor product = widened(block(dy), call.scratch[1]).mul_(unit);
    if (dweight) {
      tensor(dweight).add_(consume_column_sums(product));
      product.copy_(tensor(block(dy))).mul_(unit);
    }
    const at::Tensor along = product.mul_(tensor(weight)).mean(1, /*keepdim=*/true);
    const at::Tensor result =
        widened(block(dy), call.scratch[1]).mul_(tensor(weight)).addcmul_(unit, along, -1).mul_(r);
    if (addend) result.add_(widened(block(addend), call.scratch[0]));
    tensor(block(dx)).copy_(result);
  });
}

void rope_table(const Call& call) {
  const auto [positions, table] = call.operands<2>();
  const std::vector<float>& frequencies = call.attrs<RopeTableAttrs>().frequencies;
  const at::Tensor angles = tensor(table).copy_(tensor(positions)).unflatten(1, {2, -1});
  // As scalars, the frequencies reach a GPU without a copy that the host would wait for.
  for (int64_t j = 0; const float frequency : frequencies) angles.select(2, j++).mul_(frequency);
  angles.select(1, 0).cos_();
  angles.select(1, 1).sin_();
}

void rope(const Call& call) {
  const auto [x, table] = call.operands<2>();
  const int sign = call.attrs<RopeAttrs>().inverse ? -1 : 1;
  for_row_blocks(call, x, [&](const auto& block) {
    const auto halves = [&](const at::Tensor& heads) {
      return heads.unflatten(1, {-1, table.cols}).chunk(2, 2);
    };
    const at::Tensor rotated = widened(block(x), call.scratch[1]);
    const auto in = halves(widened(block(x), call.scratch[0]));
    const auto out = halves(rotated);
    const auto cos_sin = halves(tensor(block(table)));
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

}  // namespace

void add_layer_kernels(KernelSet& set) {
  set[OpKind::Dropout] = apply_dropout;
  set[OpKind::Residual] = residual;
  set[OpKind::RmsNorm] = rms_norm;
  set[OpKind::ResidualNorm] = residual_norm;
  set[OpKind::RmsNormBackward] = rms_norm_backward;
  set[OpKind::RopeTable] = rope_table;
  set[OpKind::Rope] = rope;
  set[OpKind::SwiGlu] = swiglu;
  set[OpKind::SwiGluBackward] = swiglu_backward;
}

}  // namespace trimtab::aten
