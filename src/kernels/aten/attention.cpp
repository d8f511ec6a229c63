#include <ATen/ops/_scaled_dot_product_flash_attention_for_cpu.h>
#include <ATen/ops/_scaled_dot_product_flash_attention_for_cpu_backward.h>

#include "kernels/aten/tensors.h"
#include "kernels/aten/tiled_attention.h"
#include "ops/gpu_attention.h"

namespace trimtab::aten {
namespace {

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
  const AttentionCall& call;
  int64_t first;
  int64_t length;

  [[nodiscard]] at::Tensor by_head(const at::Tensor& tokens) const {
    return tokens.unflatten(1, {-1, call.attrs.head_dim}).transpose(0, 1).unsqueeze(0);
  }
  [[nodiscard]] at::Tensor read(const Matrix& matrix, const Scratch& part) const {
    return by_head(widened(matrix.row_block(first, length), part));
  }
  [[nodiscard]] at::Tensor own(const Matrix& matrix) const {
    return by_head(tensor(matrix.row_block(first, length)));
  }
  [[nodiscard]] at::Tensor zeros(int64_t cols, const Scratch& part) const {
    return by_head(tensor(part.matrix(length, cols)).zero_());
  }
  [[nodiscard]] at::Tensor statistics(const Matrix& matrix) const {
    return tensor(matrix.row_block(first, length)).t().unsqueeze(0);
  }

  [[nodiscard]] int64_t window() const { return call.attrs.window; }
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
          tensor(call.scratch.aten.mask.matrix(end - begin, end - begin + earlier));
      // The logarithm of a band of ones.
      mask.fill_(1).tril_(earlier).triu_(earlier - window() + 1).log_();
      body(Span{begin - earlier, begin, end, mask});
    }
  }
};

template <class Body>
void for_each_row(const AttentionCall& call, const Body& body) {
  int64_t first = 0;
  for (int64_t i = 0; i < call.row_ends.rows; ++i) {
    const int64_t end = *call.row_ends.row<std::int32_t>(i);
    body(Row{call, first, end - first});
    first = end;
  }
}

void attention(const AttentionCall& call) {
  for_each_row(call, [&](const Row& row) {
    const at::Tensor queries = row.read(call.q, call.scratch.aten.q);
    const at::Tensor keys = row.read(call.k, call.scratch.aten.k);
    const at::Tensor values = row.read(call.v, call.scratch.aten.v);
    row.for_each_span([&](const Span& span) {
      const auto [attended, statistics] = at::_scaled_dot_product_flash_attention_for_cpu(
          span.queries(queries), span.keys(keys), span.keys(values), /*dropout_p=*/0,
          /*is_causal=*/!span.mask, span.mask, call.attrs.score_scale());
      span.queries(row.own(call.out)).copy_(attended);
      span.queries(row.statistics(call.logsumexp)).copy_(statistics);
    });
  });
}

void attention_backward(const AttentionBackwardCall& call) {
  for_each_row(forward_part(call), [&](const Row& row) {
    const at::Tensor queries = row.read(call.q, call.scratch.aten.q);
    const at::Tensor keys = row.read(call.k, call.scratch.aten.k);
    const at::Tensor values = row.read(call.v, call.scratch.aten.v);
    const at::Tensor attended = row.read(call.out, call.scratch.aten.out);
    const at::Tensor dattended = row.read(call.dout, call.scratch.aten.dout);
    // Spans share keys, whose gradients are then summed in fp32.
    const bool summing = row.exceeds_window();
    at::Tensor all_dkeys = summing ? row.zeros(call.k.cols, call.scratch.aten.dk) : at::Tensor();
    at::Tensor all_dvalues = summing ? row.zeros(call.v.cols, call.scratch.aten.dv) : at::Tensor();
    row.for_each_span([&](const Span& span) {
      const auto [dqueries, dkeys, dvalues] =
          at::_scaled_dot_product_flash_attention_for_cpu_backward(
              span.queries(dattended), span.queries(queries), span.keys(keys), span.keys(values),
              span.queries(attended), span.queries(row.statistics(call.logsumexp)), /*dropout_p=*/0,
              /*is_causal=*/!span.mask, span.mask, call.attrs.score_scale());
      span.queries(row.own(call.dq)).copy_(dqueries);
      if (summing) {
        span.keys(all_dkeys).add_(dkeys);
        span.keys(all_dvalues).add_(dvalues);
      } else {
        all_dkeys = dkeys;
        all_dvalues = dvalues;
      }
    });
    row.own(call.dk).copy_(all_dkeys);
    row.own(call.dv).copy_(all_dvalues);
  });
}

template <class Kind, KernelOf<Kind> kByLibrary>
void attend(const CallOf<Kind>& call) {
  attention_shape(*call.op).beyond_libraries(Device::Cpu) ? attend_in_tiles(call)
                                                          : kByLibrary(call);
}

}  // namespace

void add_attention_kernels(KernelSet& set) {
  set.add<ops::Attention>(attend<ops::Attention, attention>);
  set.add<ops::AttentionBackward>(attend<ops::AttentionBackward, attention_backward>);
}

}  // namespace trimtab::aten
