// The aten set's table, and its ops on whole buffers: copies, sums and the optimizer.

#include <ATen/ops/index_select.h>
#include <ATen/ops/mul.h>
#include <ATen/ops/sqrt.h>

#include <cmath>

#include "kernels/aten/tensors.h"

namespace trimtab {
namespace aten {
namespace {

/// As `for_row_blocks`, for pieces of contiguous matrices with `size` elements.
template <class Body>
void for_pieces(const Call& call, int64_t size, const Body& body) {
  const int64_t most = std::max<int64_t>(1, call.scratch[0].floats);
  for (int64_t first = 0; first < size; first += most) {
    const int64_t count = std::min(most, size - first);
    body([=](const Matrix& matrix) { return matrix.block(0, 1, first, count); });
  }
}

void zero(const Call& call) { tensor(call.matrices[0]).zero_(); }

void convert(const Call& call) { tensor(call.matrices[1]).copy_(tensor(call.matrices[0])); }

void add(const Call& call) { tensor(call.matrices[1]).add_(tensor(call.matrices[0])); }

void gather_rows(const Call& call) {
  const auto [table, indices, out, addend] = call.operands<4>();
  for_row_blocks(call, out, [&](const auto& block) {
    const auto [index, outside] =
        within(block(indices), call.attrs<TableAttrs>().first_index, table.rows);
    at::Tensor picked = tensor(call.scratch[0].matrix(block(out).rows, out.cols, table.dtype));
    at::index_select_out(picked, tensor(table), 0, index.squeeze(1));
    const at::Tensor rows = tensor(call.scratch[1].matrix(block(out).rows, out.cols));
    rows.copy_(picked).masked_fill_(outside, 0);
    if (addend) rows.add_(widened(block(addend), call.scratch[0]));
    tensor(block(out)).copy_(rows);
  });
}

void scatter_add_rows(const Call& call) {
  const auto [table, indices, in] = call.operands<3>();
  const auto [first_index, skipped_index] = call.attrs<TableAttrs>();
  for_row_blocks(call, in, [&](const auto& block) {
    const auto [index, outside] = within(block(indices), first_index, table.rows);
    const at::Tensor rows = tensor(call.scratch[0].matrix(block(in).rows, in.cols, table.dtype));
    rows.copy_(tensor(block(in)))
        .masked_fill_(outside.logical_or_(tensor(block(indices)).eq(skipped_index)), 0);
    // With int32 indices ATen adds row by row; with int64 it takes a path that allocates.
    tensor(table).index_add_(0, index.squeeze(1), rows);
  });
}

void column_sum(const Call& call) {
  const auto [in, total] = call.operands<2>();
  for_row_blocks(call, in, [&](const auto& block) {
    tensor(total).add_(consume_column_sums(widened(block(in), call.scratch[0])));
  });
}

void sum(const Call& call) {
  const auto [in, total] = call.operands<2>();
  for_pieces(call, in.rows * in.cols, [&](const auto& piece) {
    const at::Tensor terms = widened(piece(in), call.scratch[0]);
    if (call.attrs<SumAttrs>().squares) terms.square_();
    tensor(total).add_(terms.sum());
  });
}

void adamw(const Call& call) {
  const auto [weight, gradient, mean, variance, copy] = call.operands<5>();
  const auto& adam = call.attrs<AdamSettings>();
  const double rate = call.scalars.learning_rate;
  const auto step = static_cast<double>(call.scalars.step);
  for_pieces(call, weight.cols, [&](const auto& piece) {
    const at::Tensor w = tensor(piece(weight));
    const at::Tensor g =
        widened(piece(gradient), call.scratch[0]).mul_(call.scalars.gradient_scale);
    if (!adam.decoupled) g.add_(w, adam.weight_decay);
    const at::Tensor m = tensor(piece(mean)).lerp_(g, 1 - adam.beta1);
    const at::Tensor v = tensor(piece(variance)).mul_(adam.beta2).addcmul_(g, g, 1 - adam.beta2);
    const at::Tensor denominator = widened(piece(variance), call.scratch[1]).sqrt_();
    denominator.div_(std::sqrt(1 - std::pow(adam.beta2, step))).add_(adam.epsilon);
    w.mul_(adam.decoupled ? 1 - rate * adam.weight_decay : 1)
        .addcdiv_(m, denominator, -rate / (1 - std::pow(adam.beta1, step)));
    if (copy) tensor(piece(copy)).copy_(w);
  });
}

}  // namespace
}  // namespace aten

KernelSet aten_kernels() {
  KernelSet set{"aten"};
  set[OpKind::Zero] = aten::zero;
  set[OpKind::Convert] = aten::convert;
  set[OpKind::Dequantize] = aten::dequantize;
  set[OpKind::Add] = aten::add;
  set[OpKind::GatherRows] = aten::gather_rows;
  set[OpKind::ScatterAddRows] = aten::scatter_add_rows;
  set[OpKind::ColumnSum] = aten::column_sum;
  set[OpKind::Sum] = aten::sum;
  set[OpKind::AdamW] = aten::adamw;
  aten::add_dropout_kernels(set);
  aten::add_matmul_kernels(set);
  aten::add_attention_kernels(set);
  aten::add_layer_kernels(set);
  return set;
}

KernelSet aten_gpu_kernels(bool flash) {
  KernelSet set = aten_kernels();
  aten::add_gpu_matmul_kernels(set);
  aten::add_gpu_attention_kernels(set, flash);
  return set;
}

}  // namespace trimtab
