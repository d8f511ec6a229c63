#include <ATen/ops/_scaled_dot_product_flash_attention_for_cpu.h>
#include <ATen/ops/_scaled_dot_product_flash_attention_for_cpu_backward.h>

#include "kernels/aten/tensors.h"

namespace trimtab::aten {
namespace {

/// The scratch parts, in the order that ops/workspace.cpp declares them.
enum Part : std::uint8_t { kMask, kQueries, kKeys, kValues, kOut, kDout, kDkeys, kDvalues };

/// What one call of ATen's attention does: some queries of a row, with the keys that they see.
struct Span {
  int64_t first_key;
  int64_t first_query;
  int64_t end;
  std::optional<at::Tensor> mask;  ///< Causal if there is none.

  [[nodiscard]] at::Tensor queries(const at::Tensor& row) const {
    return row.slice(2, first_query, end);
  }
  [[nodiscard]] at::Tensor keys(const at::Tensor& row) const {
    return row.slice(2, first_key, end);
  }
};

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
  [[nodiscard]] at::Tensor own(const Matrix& matrix) const {
    return by_head(tensor(matrix.row_block(first, length)));
  }
  [[nodiscard]] at::Tensor zeros(int64_t cols, std::size_t part) const {
    return by_head(tensor(call.scratch[part].matrix(length, cols)).zero_());
  }
  [[nodiscard]] at::Tensor statistics(const Matrix& matrix) const {
    return tensor(matrix.row_block(first, length)).t().unsqueeze(0);
  }

  [[nodiscard]] int64_t window() const { return call.attrs<AttentionAttrs>().window; }
  [[nodiscard]] bool exceeds_window() const { return window() > 0 && length > window(); }

  template <class Body>
  void for_each_span(const Body& body) const {
    if (!exceeds_window()) {
      body(Span{0, 0, length, {}});
      return;
    }
    for (int64_t begin = 0; begin < length; begin += tile::kAtenRows) {
      const int64_t end = std::min(begin + tile::kAtenRows, length);
      const int64_t earlier = std::min(begin, window() - 1);
      const at::Tensor mask =
          tensor(call.scratch[kMask].matrix(end - begin, end - begin + earlier));
      // The logarithm of a band of ones.
      mask.fill_(1).tril_(earlier).triu_(earlier - window() + 1).log_();
      body(Span{begin - earlier, begin, end, mask});
    }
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
    const at::Tensor queries = row.read(q, kQueries);
    const at::Tensor keys = row.read(k, kKeys);
    const at::Tensor values = row.read(v, kValues);
    row.for_each_span([&](const Span& span) {
      const auto [attended, statistics] = at::_scaled_dot_product_flash_attention_for_cpu(
          span.queries(queries), span.keys(keys), span.keys(values), /*dropout_p=*/0,
          /*is_causal=*/!span.mask, span.mask);
      span.queries(row.own(out)).copy_(attended);
      span.queries(row.statistics(logsumexp)).copy_(statistics);
    });
  });
}

void attention_backward(const Call& call) {
  const auto [q, k, v, row_ends, out, logsumexp, dout, dq, dk, dv] = call.operands<10>();
  for_each_row(call, row_ends, [&](const Row& row) {
    const at::Tensor queries = row.read(q, kQueries);
    const at::Tensor keys = row.read(k, kKeys);
    const at::Tensor values = row.read(v, kValues);
    const at::Tensor attended = row.read(out, kOut);
    const at::Tensor dattended = row.read(dout, kDout);
    // Spans share keys, whose gradients are then summed in fp32.
    const bool summing = row.exceeds_window();
    at::Tensor all_dkeys = summing ? row.zeros(k.cols, kDkeys) : at::Tensor();
    at::Tensor all_dvalues = summing ? row.zeros(v.cols, kDvalues) : at::Tensor();
    row.for_each_span([&](const Span& span) {
      const auto [dqueries, dkeys, dvalues] =
          at::_scaled_dot_product_flash_attention_for_cpu_backward(
              span.queries(dattended), span.queries(queries), span.keys(keys), span.keys(values),
              span.queries(attended), span.queries(row.statistics(logsumexp)), /*dropout_p=*/0,
              /*is_causal=*/!span.mask, span.mask);
      span.queries(row.own(dq)).copy_(dqueries);
      if (summing) {
        span.keys(all_dkeys).add_(dkeys);
        span.keys(all_dvalues).add_(dvalues);
      } else {
        all_dkeys = dkeys;
        all_dvalues = dvalues;
      }
    });
    row.own(dk).copy_(all_dkeys);
    row.own(dv).copy_(all_dvalues);
  });
}

template <Kernel kByLibrary>
void attend(const Call& call) {
  call.head_keys() ? attend_with_dropout(call) : kByLibrary(call);
}

}  // namespace

void add_attention_kernels(KernelSet& set) {
  set[OpKind::Attention] = attend<attention>;
  set[OpKind::AttentionBackward] = attend<attention_backward>;
}

}  // namespace trimtab::aten
