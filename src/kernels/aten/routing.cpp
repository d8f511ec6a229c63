// Choosing experts and sorting tokens by them. None of it makes a GPU's host wait.

#include "ops/kinds/routing.h"

#include <ATen/ops/arange.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/index_select.h>
#include <ATen/ops/searchsorted.h>

#include <cmath>

#include "kernels/aten/tensors.h"
#include "kernels/experts.h"

namespace trimtab::aten {
namespace {

using at::Tensor;

Tensor row_sums(const Tensor& x) { return x.sum(1, /*keepdim=*/true); }

void route(const CallOf<ops::Route>& call) {
  const RouteAttrs& attrs = call.attrs;
  for_row_blocks(call.scratch.first, call.logits, [&](const auto& block) {
    const Tensor scores = tensor(block(call.scores)).copy_(tensor(block(call.logits)));
    if (attrs.sigmoid) {
      scores.sigmoid_();
    } else {
      scores.sub_(scores.amax(1, /*keepdim=*/true)).exp_();
      scores.div_(row_sums(scores));
    }
    const Tensor merits = widened(block(call.scores), call.scratch.first);
    if (call.bias) merits.add_(tensor(call.bias));
    if (attrs.top_groups < attrs.groups) {
      const Tensor groups = merits.unflatten(1, {attrs.groups, -1});
      const Tensor sums = std::get<0>(groups.topk(2)).sum(2);
      const Tensor best = std::get<1>(sums.topk(attrs.top_groups));
      groups.add_(sums.fill_(-INFINITY).scatter_(1, best, 0).unsqueeze(2));
    }
    const Tensor chosen = tensor(block(call.chosen)).zero_();
    chosen.scatter_(1, std::get<1>(merits.topk(attrs.top_k)), 1);
    const Tensor weights = tensor(block(call.weights)).copy_(scores).mul_(chosen);
    if (attrs.normalised) weights.div_(row_sums(weights).add_(1e-20));
    weights.mul_(attrs.scale);
  });
}

void route_backward(const CallOf<ops::RouteBackward>& call) {
  const RouteAttrs& attrs = call.attrs;
  for_row_blocks(call.scratch.first, call.weights, [&](const auto& block) {
    const Tensor weights = tensor(block(call.weights));
    const Tensor scores = tensor(block(call.scores));
    const Tensor d = tensor(block(call.dlogits)).copy_(tensor(block(call.dweights))).mul_(weights);
    if (attrs.normalised) d.addcmul_(weights, row_sums(d), -1 / attrs.scale);
    if (attrs.sigmoid) d.mul_(widened(block(call.scores), call.scratch.first).neg_().add_(1));
    if (!attrs.sigmoid && !attrs.normalised) d.addcmul_(scores, row_sums(d), -1);
    if (!call.dscores) return;
    const Tensor terms = widened(block(call.dscores), call.scratch.first).mul_(scores);
    d.add_(terms).addcmul_(scores, row_sums(terms), -1);
  });
}

/// The counts are whole numbers, and so their sums are the same in any order.
void balance(const CallOf<ops::Balance>& call) {
  const int64_t tokens = call.chosen.rows;
  if (tokens == 0) return;
  const Tensor ends = tensor(call.row_ends).squeeze(1);
  const Tensor row = at::searchsorted(ends, at::arange(tokens, ends.options()), /*out_int32=*/true,
                                      /*right=*/true);
  const Tensor lengths = ends.sub(at::cat({ends.new_zeros({1}), ends}).slice(0, 0, -1));
  const Tensor factors = lengths.to(at::kFloat).mul_(call.attrs.layers).square_().reciprocal_();
  factors.mul_(call.chosen.cols).masked_fill_(lengths.le(1), 0);
  const Tensor sums = tensor(call.scratch.sums.matrix(call.row_ends.rows, call.chosen.cols));
  sums.zero_().index_add_(0, row, tensor(call.chosen)).mul_(factors.unsqueeze(1));
  Tensor slopes = tensor(call.dscores);
  at::index_select_out(slopes, sums, 0, row);
  tensor(call.losses).copy_(row_sums(widened(call.scores, call.scratch.sums).mul_(slopes)));
  slopes.mul_(call.attrs.coefficient * call.scalars.row_scale);
}

void dispatch(const CallOf<ops::Dispatch>& call) {
  const Tensor offsets = tensor(call.offsets).squeeze(0).zero_();
  const int64_t tokens = call.weights.rows;
  if (tokens == 0) return;
  const int64_t experts = call.offsets.cols - 1;
  const int64_t slots = call.tokens.cols;
  // Both are [experts, tokens]. A running count of the pairs gives each its routed row, plus one.
  const Tensor weights = tensor(call.weights).narrow(1, call.attrs.first_expert, experts).t();
  const Tensor counts = tensor(call.scratch.counts.matrix(experts, tokens, DType::I32));
  const Tensor taken = tensor(call.scratch.taken.matrix(experts, tokens, DType::I32));
  taken.copy_(counts.view(at::kFloat).copy_(weights).ne_(0));
  taken.mul_(counts.copy_(taken).cumsum_(0).le_(slots));
  counts.copy_(taken).view(-1).cumsum_(0);
  offsets.narrow(0, 1, experts).copy_(counts.select(1, -1));
  tensor(call.places)
      .fill_(-1)
      .narrow(1, call.attrs.first_expert, experts)
      .t()
      .copy_(taken.mul_(counts).sub_(1));

  const Tensor row = at::arange(tokens * slots, offsets.options());
  const Tensor pair = at::searchsorted(counts.view(-1), row, /*out_int32=*/true, /*right=*/true);
  const Tensor beyond = pair.ge(experts * tokens);
  pair.masked_fill_(beyond, 0);
  Tensor sorted = tensor(routed(call.sorted, slots)).squeeze(1);
  at::index_select_out(sorted, taken.view(at::kFloat).copy_(weights).view(-1), 0, pair);
  sorted.masked_fill_(beyond, 0);
  tensor(routed(call.tokens, slots)).squeeze(1).copy_(pair.remainder_(tokens));
}

void combine(const CallOf<ops::Combine>& call) {
  const int64_t slots = call.rows.cols / call.out.cols;
  const Matrix rows = routed(call.rows, slots);
  for_row_blocks(call.scratch.first, call.out, [&](const auto& block) {
    const Matrix out = block(call.out);
    const Tensor places = tensor(block(call.places));
    const Tensor own = std::get<0>(places.topk(slots));
    const Tensor sums = tensor(call.scratch.first.matrix(out.rows, out.cols)).zero_();
    const Matrix picked = call.scratch.second.matrix(out.rows, out.cols, out.dtype);
    for (int64_t slot = 0; slot < slots; ++slot) {
      const Tensor row = own.select(1, slot);
      Tensor terms = tensor(picked);
      at::index_select_out(terms, tensor(rows), 0, row.clamp_min(0));
      sums.add_(widened(picked, call.scratch.third).masked_fill_(row.lt(0).unsqueeze(1), 0));
    }
    tensor(out).copy_(sums);
    if (!call.unsorted) return;
    const Tensor found =
        tensor(call.sorted).view(-1).index_select(0, places.clamp_min(0).flatten());
    tensor(block(call.unsorted)).copy_(found.view_as(places)).masked_fill_(places.lt(0), 0);
  });
}

void resize_rows(const CallOf<ops::ResizeRows>& call) {
  const int64_t rows = std::min(call.in.rows, call.out.rows);
  tensor(call.out).slice(0, 0, rows).copy_(tensor(call.in).slice(0, 0, rows));
  tensor(call.out).slice(0, rows).zero_();
}

}  // namespace

void add_routing_kernels(KernelSet& set) {
  set.add<ops::Route>(route);
  set.add<ops::RouteBackward>(route_backward);
  set.add<ops::Balance>(balance);
  set.add<ops::Dispatch>(dispatch);
  set.add<ops::Combine>(combine);
  set.add<ops::ResizeRows>(resize_rows);
}

}  // namespace trimtab::aten
