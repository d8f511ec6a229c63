// The aten set's table, and its ops on whole buffers: copies, sums and the optimizer.

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/ops/index_select.h>
#include <ATen/ops/mul.h>
#include <ATen/ops/sqrt.h>

#include <cmath>

#include "kernels/aten/tensors.h"
#include "ops/kinds/adamw.h"
#include "ops/kinds/add.h"
#include "ops/kinds/column_sum.h"
#include "ops/kinds/convert.h"
#include "ops/kinds/rows.h"
#include "ops/kinds/sum.h"
#include "ops/kinds/zero.h"

namespace trimtab {
namespace aten {
namespace {

/// As `for_row_blocks`, for pieces of contiguous matrices with `size` elements.
template <class Body>
void for_pieces(const Scratch& room, int64_t size, const Body& body) {
  const int64_t most = std::max<int64_t>(1, room.floats);
  for (int64_t first = 0; first < size; first += most) {
    const int64_t count = std::min(most, size - first);
    body([=](const Matrix& matrix) { return matrix.block(0, 1, first, count); });
  }
}

void zero(const CallOf<ops::Zero>& call) { tensor(call.out).zero_(); }

void convert(const CallOf<ops::Convert>& call) { tensor(call.out).copy_(tensor(call.in)); }

void add(const CallOf<ops::Add>& call) { tensor(call.total).add_(tensor(call.in)); }

void accumulate(const CallOf<ops::Accumulate>& call) {
  for_row_blocks(call.scratch.first, call.in, [&](const auto& block) {
    tensor(block(call.total)).add_(widened(block(call.in), call.scratch.first));
  });
}

void gather_rows(const CallOf<ops::GatherRows>& call) {
  for_row_blocks(call.scratch.first, call.out, [&](const auto& block) {
    const auto [index, outside] =
        within(block(call.index), call.attrs.first_index, call.table.rows);
    at::Tensor picked =
        tensor(call.scratch.first.matrix(block(call.out).rows, call.out.cols, call.table.dtype));
    at::index_select_out(picked, tensor(call.table), 0, index.squeeze(1));
    const at::Tensor rows = tensor(call.scratch.second.matrix(block(call.out).rows, call.out.cols));
    rows.copy_(picked).masked_fill_(outside, 0);
    if (call.addend) rows.add_(widened(block(call.addend), call.scratch.first));
    tensor(block(call.out)).copy_(rows);
  });
}

void scatter_add_rows(const CallOf<ops::ScatterAddRows>& call) {
  const auto [first_index, skipped_index] = call.attrs;
  for_row_blocks(call.scratch.first, call.in, [&](const auto& block) {
    const auto [index, outside] = within(block(call.index), first_index, call.table.rows);
    const at::Tensor rows =
        tensor(call.scratch.first.matrix(block(call.in).rows, call.in.cols, call.table.dtype));
    rows.copy_(tensor(block(call.in)))
        .masked_fill_(outside.logical_or_(tensor(block(call.index)).eq(skipped_index)), 0);
    // With int32 indices ATen adds row by row; with int64 it takes a path that allocates.
    // A GPU adds in no fixed order, except in torch's deterministic mode, which allocates too.
    tensor(call.table).index_add_(0, index.squeeze(1), rows);
  });
}

void column_sum(const CallOf<ops::ColumnSum>& call) {
  for_row_blocks(call.scratch.first, call.in, [&](const auto& block) {
    tensor(call.total).add_(consume_column_sums(widened(block(call.in), call.scratch.first)));
  });
}

void sum(const CallOf<ops::Sum>& call) {
  for_pieces(call.scratch.first, call.in.rows * call.in.cols, [&](const auto& piece) {
    const at::Tensor terms = widened(piece(call.in), call.scratch.first);
    if (call.attrs.squares) terms.square_();
    tensor(call.total).add_(terms.sum());
  });
}

void adamw(const CallOf<ops::AdamW>& call) {
  const auto& adam = call.attrs;
  const double rate = call.scalars.learning_rate;
  const auto step = static_cast<double>(call.scalars.step);
  for_pieces(call.scratch.first, call.weight.cols, [&](const auto& piece) {
    const at::Tensor w = tensor(piece(call.weight));
    const at::Tensor g =
        widened(piece(call.gradient), call.scratch.first).mul_(call.scalars.gradient_scale);
    if (!adam.decoupled) g.add_(w, adam.weight_decay);
    const at::Tensor m = tensor(piece(call.mean)).lerp_(g, 1 - adam.beta1);
    const at::Tensor v =
        tensor(piece(call.variance)).mul_(adam.beta2).addcmul_(g, g, 1 - adam.beta2);
    const at::Tensor denominator = widened(piece(call.variance), call.scratch.second).sqrt_();
    denominator.div_(std::sqrt(1 - std::pow(adam.beta2, step))).add_(adam.epsilon);
    w.mul_(adam.decoupled ? 1 - rate * adam.weight_decay : 1)
        .addcdiv_(m, denominator, -rate / (1 - std::pow(adam.beta1, step)));
    if (call.copy) tensor(piece(call.copy)).copy_(w);
  });
}

}  // namespace
}  // namespace aten

std::vector<float> first_normals_of_torch(std::uint64_t seed, int64_t count, double deviation) {
  std::vector<float> values(index_of(count));
  aten::tensor({values.data(), DType::F32, 1, count, count})
      .normal_(0, deviation, at::detail::createCPUGenerator(seed));
  return values;
}

KernelSet aten_kernels() {
  KernelSet set{"aten"};
  set.add<ops::Zero>(aten::zero);
  set.add<ops::Convert>(aten::convert);
  set.add<ops::Add>(aten::add);
  set.add<ops::Accumulate>(aten::accumulate);
  set.add<ops::GatherRows>(aten::gather_rows);
  set.add<ops::ScatterAddRows>(aten::scatter_add_rows);
  set.add<ops::ColumnSum>(aten::column_sum);
  set.add<ops::Sum>(aten::sum);
  set.add<ops::AdamW>(aten::adamw);
  aten::add_byte_state_kernels(set);
  aten::add_dora_kernels(set);
  aten::add_cache_kernels(set);
  aten::add_convolution_kernels(set);
  aten::add_delta_rule_kernels(set);
  aten::add_dequantize_kernel(set);
  aten::add_dropout_kernels(set);
  aten::add_expert_kernels(set);
  aten::add_routing_kernels(set);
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
