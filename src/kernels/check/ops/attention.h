#pragma once

#include <ATen/TensorOperators.h>
#include <ATen/ops/tensor.h>

#include <cmath>

#include "kernels/check/catalog.h"
#include "kernels/check/ops/dropout.h"
#include "ops/kinds/attention.h"

namespace trimtab::checks {

/// As [query heads, tokens, width]. Keys and values are repeated for their group.
inline Exact by_head(const Formula& f, std::string_view name, int64_t width) {
  const at::Tensor own = f.values(name).unflatten(1, {-1, width}).transpose(0, 1);
  return Exact::given(own.repeat_interleave(f.values("logsumexp").size(1) / own.size(0), 0));
}

/// Calls body(begin, end, first key, end key, scores, mask) for blocks of the queries of each row.
/// A key that is not seen gets a score that is too low to count.
template <class Body>
void for_scores(const Formula& f, const Body& body) {
  constexpr int64_t kQueries = 64;
  const auto [dim, longest_row, window, probability, scale, softcap] = f.attrs<AttentionAttrs>();
  const Exact q = by_head(f, "q", dim);
  const Exact k = by_head(f, "k", dim);
  const int64_t reach = window > 0 ? window : longest_row;
  const at::Tensor& key_ends = f.values(f.has("key_ends") ? "key_ends" : "row_ends");
  for (int64_t row = 0, start = 0, asking = 0; row < key_ends.size(0); ++row) {
    const auto row_end = f.values("row_ends")[row].item<int64_t>();
    const int64_t shift = key_ends[row].item<int64_t>() - row_end;
    for (int64_t begin = asking; begin < row_end; begin += kQueries) {
      const int64_t end = std::min(begin + kQueries, row_end);
      const int64_t first = std::max(start, begin + shift - reach + 1);
      const int64_t last = end + shift;
      const Exact scores =
          capped(Terms::of(q.slice(1, begin, end), k.slice(1, first, last).transposed()).total() *
                     f.attrs<AttentionAttrs>().score_scale(),
                 softcap);
      const at::Tensor back =
          index_range(begin + shift, last).unsqueeze(1) - index_range(first, last);
      scores.value.masked_fill_((back < 0) | (back >= reach), -300);
      std::optional<Exact> mask;
      if (f.has("head_keys")) {
        const at::Tensor keys = f.values("head_keys").slice(0, begin, end).unflatten(1, {-1, 2});
        mask = dropout_mask(keys.transpose(0, 1).flatten(0, 1), first - start, last - first,
                            probability)
                   .moved([&](const at::Tensor& t) { return t.view_as(scores.value); });
      }
      body(begin, end, first, last, scores, [&](const Exact& x) { return mask ? x * *mask : x; });
    }
    asking = row_end;
    start = row_end + shift;
  }
}

inline void write_by_head(Formula& f, std::string_view name, const Exact& x) {
  f.write(name, x.moved([](const at::Tensor& t) { return t.transpose(0, 1); }));
}

inline void attention(Formula& f) {
  const Exact v = by_head(f, "v", f.attrs<AttentionAttrs>().head_dim);
  std::vector<Exact> outs;
  std::vector<Exact> totals;
  for_scores(f, [&](int64_t, int64_t, int64_t first, int64_t last, const Exact& scores,
                    const auto& dropped) {
    const Exact p = exp(scores - totals.emplace_back(logsumexp(scores)));
    outs.push_back(Terms::of(dropped(p).kept_as(f.narrow()), v.slice(1, first, last)).total());
  });
  write_by_head(f, "out", joined(outs, 1));
  write_by_head(f, "logsumexp", joined(totals, 1));
}

inline void attention_backward(Formula& f) {
  const int64_t dim = f.attrs<AttentionAttrs>().head_dim;
  const double scale = f.attrs<AttentionAttrs>().score_scale();
  const double softcap = f.attrs<AttentionAttrs>().softcap;
  const int64_t group = f.values("q").size(1) / f.values("k").size(1);
  const Exact q = by_head(f, "q", dim);
  const Exact k = by_head(f, "k", dim);
  const Exact v = by_head(f, "v", dim);
  const Exact dout = by_head(f, "dout", dim);
  const Exact totals = by_head(f, "logsumexp", 1).kept_as(DType::F32);
  // A kernel may take the mean of a query's dp from `out`, which has been rounded.
  const at::Tensor from_out =
      row_sum(dout * by_head(f, "out", dim).kept_as(f.dtype("out"))).variance;
  const auto zeros = [&] { return k.value.new_zeros(k.value.sizes()); };
  Terms dk{zeros(), zeros(), zeros(), group * f.attrs<AttentionAttrs>().longest_row};
  Terms dv{zeros(), zeros(), zeros(), dk.count};
  std::vector<Exact> dq;
  for_scores(f, [&](int64_t begin, int64_t end, int64_t first, int64_t last, const Exact& scores,
                    const auto& dropped) {
    const auto mine = [&](const Exact& x) { return x.slice(1, begin, end); };
    const auto seen = [&](const Exact& x) { return x.slice(1, first, last); };
    const auto add = [&](const Terms& total, const Exact& weights, const Exact& x) {
      const Terms terms = Terms::of(weights.kept_as(f.narrow()).transposed(), mine(x));
      total.sum.slice(1, first, last).add_(terms.sum);
      total.squares.slice(1, first, last).add_(terms.squares);
      total.variance.slice(1, first, last).add_(terms.variance);
    };
    const Exact p = exp(scores - mine(totals));
    const Exact dp = dropped(Terms::of(mine(dout), seen(v).transposed()).total());
    const Exact mean = row_sum(p * dp);
    mean.variance.add_(from_out.slice(1, begin, end));
    const Exact sloped = softcap > 0 ? p * slope_of_cap(scores, softcap) : p;
    const Exact ds = sloped * (dp - mean) * scale;
    add(dv, dropped(p), dout);
    add(dk, ds, q);
    // The mean's error is the same in all of a query's terms, and so does not even out.
    dq.emplace_back(Terms::of(ds.kept_as(f.narrow()), seen(k)).total())
        .variance.addcmul_(mean.variance, sloped.value.matmul(seen(k).value).square(),
                           scale * scale);
  });
  write_by_head(f, "dq", joined(dq, 1));
  for (const auto& [name, terms] : {std::pair{"dk", dk}, {"dv", dv}}) {
    write_by_head(f, name,
                  row_sum(terms.total().kept_as(f.narrow()).moved([&](const at::Tensor& t) {
                    return t.unflatten(0, {-1, group}).movedim(1, -1);
                  })));
  }
}

inline DType attention_narrow(const Example& example) {
  return example["head_keys"].values.defined() ? DType::F32 : example["q"].dtype;
}

/// Nine short rows and a long one: more than one call of a GPU's library takes.
inline void attention_case(Checker& c, int64_t window, float dropout, float softcap = 0,
                           bool earlier_keys = false) {
  constexpr int64_t kHeads = 6;
  const auto last = static_cast<int>(c.sizes.tokens);
  const Operand ends{at::tensor({1, 2, 3, 4, 5, 6, 7, 9, 12, last}).unsqueeze(1), DType::I32,
                     Symbol::Rows};
  const AttentionAttrs attrs{c.sizes.head_dim,
                             c.sizes.tokens - (earlier_keys ? 5 : 12),
                             window,
                             dropout,
                             window > 0 ? 0.2F : 0,
                             softcap};
  const Operand keys = dropout > 0 ? c.indices(INT32_MAX, 2 * kHeads) : Operand{};
  const Operand q = c.tokens(kHeads * c.sizes.head_dim);
  const int more = earlier_keys ? 15 : 0;
  const auto heads = [&] {
    return Operand{c.fixed(last + more, 2 * c.sizes.head_dim, c.dtype).values, c.dtype,
                   earlier_keys ? Symbol::SequenceTokens : Symbol::Tokens, /*margin=*/8};
  };
  const Operand k = heads();
  const Operand v = heads();
  Operand key_ends = earlier_keys ? ends : Operand{};
  if (earlier_keys)
    key_ends.values = ends.values + at::tensor({0, 3, 3, 3, 3, 3, 3, 8, 8, more}).unsqueeze(1);
  Operand out = q;
  Operand logsumexp = c.per_token(kHeads);
  const auto forward = c.run<ops::Attention>({.q = q,
                                              .k = k,
                                              .v = v,
                                              .row_ends = ends,
                                              .out = out,
                                              .logsumexp = logsumexp,
                                              .head_keys = keys,
                                              .key_ends = key_ends},
                                             attrs);
  out.values = forward.out;
  logsumexp.values = forward.logsumexp;
  c.run<ops::AttentionBackward>({.q = q,
                                 .k = k,
                                 .v = v,
                                 .row_ends = ends,
                                 .out = out,
                                 .logsumexp = logsumexp,
                                 .dout = c.tokens(kHeads * c.sizes.head_dim),
                                 .dq = q,
                                 .dk = k,
                                 .dv = v,
                                 .head_keys = keys,
                                 .key_ends = key_ends},
                                attrs);
}

inline void attention_cases(Checker& c) {
  attention_case(c, /*window=*/0, /*dropout=*/0);
  attention_case(c, c.sizes.tokens / 4, /*dropout=*/0);
  attention_case(c, c.sizes.tokens / 4, /*dropout=*/0.2F);
  attention_case(c, /*window=*/0, /*dropout=*/0, /*softcap=*/2);
  for (const int64_t window : {int64_t{0}, c.sizes.tokens / 4})
    attention_case(c, window, /*dropout=*/0, /*softcap=*/0, /*earlier_keys=*/true);
}

inline OpChecks attention_checks() {
  return {{{ops::Attention::kName, attention, attention_narrow},
           {ops::AttentionBackward::kName, attention_backward, attention_narrow}},
          attention_cases};
}

}  // namespace trimtab::checks
