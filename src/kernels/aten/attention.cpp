#include <ATen/ops/_scaled_dot_product_flash_attention_for_cpu.h>
#include <ATen/ops/_scaled_dot_product_flash_attention_for_cpu_backward.h>

#include "kernels/aten/tensors.h"

namespace trimtab::aten {
namespace {

/// One packed row of an attention call, in the [1, heads, tokens, head_dim] form that ATen takes.
struct Row {
  const Call& call;
  int64_t first;
  int64_t length;

  [[nodiscard]] at::Tensor by_head(const at::Tensor& tokens) const {
    return tokens.unflatten(1, {-1, call.attrs<AttentionAttrs>().head_dim})
        .transpose(0, 1)
        .unsqueeze(0);
  }
  [[nodiscard]] at::Tensor read(const Matrix& matrix, std::size_t part) const {
    return by_head(widened(matrix.row_block(first, length), call.scratch[part]));
  }
  void write(const Matrix& matrix, const at::Tensor& value) const {
    by_head(tensor(matrix.row_block(first, length))).copy_(value);
  }
  [[nodiscard]] at::Tensor statistics(const Matrix& matrix) const {
    return tensor(matrix.row_block(first, length)).t().unsqueeze(0);
  }
};

template <class Body>
void for_each_row(const Call& call, const Matrix& row_ends, const Body& body) {
  int64_t first = 0;
  for (int64_t i = 0; i < row_ends.rows; ++i) {
    const int64_t end = *row_ends.row<std::int32_t>(i);
    body(Row{call, first, end - first});
    first = end;
  }
}

void attention(const Call& call) {
  const auto [q, k, v, row_ends, out, logsumexp] = call.operands<6>();
  for_each_row(call, row_ends, [&](const Row& row) {
    const auto [attended, statistics] = at::_scaled_dot_product_flash_attention_for_cpu(
        row.read(q, 0), row.read(k, 1), row.read(v, 2), /*dropout_p=*/0, /*is_causal=*/true);
    row.write(out, attended);
    row.statistics(logsumexp).copy_(statistics);
  });
}

void attention_backward(const Call& call) {
  const auto [q, k, v, row_ends, out, logsumexp, dout, dq, dk, dv] = call.operands<10>();
  for_each_row(call, row_ends, [&](const Row& row) {
    const auto [dqueries, dkeys, dvalues] =
        at::_scaled_dot_product_flash_attention_for_cpu_backward(
            row.read(dout, 4), row.read(q, 0), row.read(k, 1), row.read(v, 2), row.read(out, 3),
            row.statistics(logsumexp),
            /*dropout_p=*/0, /*is_causal=*/true);
    row.write(dq, dqueries);
    row.write(dk, dkeys);
    row.write(dv, dvalues);
  });
}

}  // namespace

void add_attention_kernels(KernelSet& set) {
  set[OpKind::Attention] = attention;
  set[OpKind::AttentionBackward] = attention_backward;
}

}  // namespace trimtab::aten
