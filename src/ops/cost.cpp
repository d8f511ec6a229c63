#include "ops/cost.h"

#include <algorithm>

#include "ops/table.h"

namespace trimtab {
namespace {

double rows_of(const View& view, const Contents& contents, int tensor_ranks) {
  const int64_t counts[] = {view.rows.capacity, contents.tokens, contents.supervised, contents.rows,
                            ceil_div(contents.tokens, tensor_ranks)};
  return static_cast<double>(counts[static_cast<std::size_t>(view.rows.symbol)]);
}

double matmul_flops(const Op& op, const Contents& contents, int tensor_ranks) {
  const View& a = op.operands[0];
  return 2 * rows_of(a, contents, tensor_ranks) * static_cast<double>(a.cols * op.operands[4].cols);
}

/// The forward has two products. The backward has four, and computes the scores again.
double attention_flops(const Op& op, const Contents& contents) {
  const int64_t window = std::get<AttentionAttrs>(op.attrs).window;
  const int64_t pairs =
      window > 0 ? std::min(contents.pairs, contents.tokens * window) : contents.pairs;
  const int products = op.kind == OpKind::Attention ? 2 : 5;
  return 2.0 * products * static_cast<double>(pairs) * static_cast<double>(op.operands[0].cols);
}

double head_flops(const Op& op, const Contents& contents, int tensor_ranks) {
  const auto [x, weight, u, b, labels, result, dx, dweight, du, db] = operands_of<10>(op);
  const auto products = [](const View& din, const View& dmatrix) {
    return 1 + (din ? 1 : 0) + (dmatrix ? 1 : 0);
  };
  const int64_t width = x.cols * products(dx, dweight) + u.cols * products(du, db);
  return 2 * rows_of(x, contents, tensor_ranks) * static_cast<double>(weight.rows.capacity * width);
}

double flops_of(const Op& op, const Contents& contents, int tensor_ranks) {
  switch (op.kind) {
    case OpKind::Matmul:
      return matmul_flops(op, contents, tensor_ranks);
    case OpKind::Attention:
    case OpKind::AttentionBackward:
      return attention_flops(op, contents);
    case OpKind::HeadLoss:
    case OpKind::HeadStatistics:
    case OpKind::HeadBackward:
      return head_flops(op, contents, tensor_ranks);
    default:
      return 0;
  }
}

}  // namespace

double bytes_of(const View& view, const Contents& contents, int tensor_ranks) {
  return rows_of(view, contents, tensor_ranks) *
         static_cast<double>(view.cols * size_of(view.dtype));
}

Work work_of(const Op& op, const Contents& contents, int tensor_ranks) {
  const bool indexes = op.kind == OpKind::GatherRows || op.kind == OpKind::ScatterAddRows;
  Work work{.flops = flops_of(op, contents, tensor_ranks)};
  for (std::size_t i = 0; i < op.operands.size(); ++i) {
    const Access access = spec_of(op.kind).operands[i].access;
    View view = op.operands[i];
    if (indexes && i == 0) view.rows = op.operands[1].rows;  // only the table's indexed rows
    const int passes = (reads(access) ? 1 : 0) + (writes(access) ? 1 : 0);
    if (view) work.bytes += passes * bytes_of(view, contents, tensor_ranks);
  }
  return work;
}

}  // namespace trimtab
