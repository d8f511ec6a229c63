#include "kernels/aten/tiled_attention.h"

#include <ATen/ops/arange.h>
#include <ATen/ops/bmm.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/searchsorted.h>
#include <ATen/ops/sub.h>

#include <cmath>

#include "kernels/aten/dropout.h"

namespace trimtab::aten {
namespace {

/// Attention in fp32, for all heads and a tile of queries at a time. A GPU's host never learns
/// where a row ends, so a tile takes every key that the longest row would reach, and hides those of
/// other rows. Tensors are [key heads, query heads of each, tokens, width].
class TiledAttention {
 public:
  explicit TiledAttention(const AttentionCall& call)
      : call_(call),
        parts_(call.scratch.tiled),
        attrs_(call.attrs),
        tokens_(call.q.rows),
        kv_heads_(call.k.cols / attrs_.head_dim),
        reach_(attrs_.window > 0 ? std::min(attrs_.window, attrs_.longest_row)
                                 : attrs_.longest_row),
        scale_(attrs_.score_scale()),
        keys_(copy(by_head(call.k), parts_.keys)),
        values_(copy(by_head(call.v), parts_.values)) {
    const at::Tensor ends = tensor(call.row_ends).squeeze(1);
    const at::Tensor key_ends = tensor(key_ends_of(call)).squeeze(1);
    index_ = at::arange(call.k.rows, ends.options());
    const at::Tensor queries = index_.slice(0, 0, tokens_);
    const at::Tensor row = at::searchsorted(ends, queries, /*out_int32=*/true, /*right=*/true);
    row_starts_ = at::cat({ends.new_zeros({1}), key_ends}).index_select(0, row).unsqueeze(1);
    own_keys_ = key_ends.sub(ends).index_select(0, row).add_(queries).unsqueeze(1);
  }

  void forward() {
    while (next_tile()) {
      const at::Tensor queries = copy(mine(call_.q), parts_.queries);
      const auto [p, mask] = scores_and_mask(queries);
      const at::Tensor top = p.amax(3, /*keepdim=*/true);
      const at::Tensor total = p.sub_(top).exp_().sum(3, /*keepdim=*/true);
      p.div_(total);
      if (mask.defined()) p.mul_(mask);
      mine(call_.logsumexp).copy_(total.log_().add_(top));
      mine(call_.out).copy_(product(p, seen(values_), parts_.queries));
    }
  }

  void backward(const AttentionBackwardCall& call) {
    const at::Tensor dkeys = room(parts_.dkeys, keys_.sizes()).zero_();
    const at::Tensor dvalues = room(parts_.dvalues, values_.sizes()).zero_();
    while (next_tile()) {
      const at::Tensor queries = copy(mine(call.q), parts_.queries);
      const at::Tensor d = copy(mine(call.dout), parts_.dout);
      const auto [p, mask] = scores_and_mask(queries);
      at::Tensor slopes;  // of the cap
      if (const float softcap = attrs_.softcap; softcap > 0)
        slopes = copy(p, parts_.slopes).clamp_min_(-softcap).div_(softcap).square_().neg_().add_(1);
      p.sub_(mine(call.logsumexp)).exp_();
      const at::Tensor dropped = mask.defined() ? mask.mul_(p) : p;
      const at::Tensor ds = product(d, seen(values_).mT(), parts_.dscores).mul_(dropped);
      ds.addcmul_(p, ds.sum(3, /*keepdim=*/true), -1).mul_(scale_);
      if (slopes.defined()) ds.mul_(slopes);
      seen(dvalues).baddbmm_(dropped.flatten(1, 2).mT(), d.flatten(1, 2));
      seen(dkeys).baddbmm_(ds.flatten(1, 2).mT(), queries.flatten(1, 2));
      mine(call.dq).copy_(product(ds, seen(keys_), parts_.queries));
    }
    by_head(call.dk).copy_(dkeys);
    by_head(call.dv).copy_(dvalues);
  }

 private:
  bool next_tile() {
    begin_ = end_;
    end_ = std::min(tokens_, begin_ + parts_.queries.floats / call_.q.cols);
    // Of several rows, the first may have no keys before its queries.
    const int64_t earlier = call_.row_ends.rows == 1 ? call_.k.rows - tokens_ : 0;
    first_key_ = std::max<int64_t>(0, earlier + begin_ - reach_ + 1);
    end_key_ = end_ + call_.k.rows - tokens_;
    return begin_ < tokens_;
  }

  [[nodiscard]] static at::Tensor room(const Scratch& part, at::IntArrayRef sizes,
                                       DType dtype = DType::F32) {
    return tensor(part.matrix(1, c10::multiply_integers(sizes), dtype)).view(sizes);
  }
  [[nodiscard]] static at::Tensor copy(const at::Tensor& source, const Scratch& part) {
    return room(part, source.sizes()).copy_(source);
  }

  /// Of an operand with as many heads as `like`.
  [[nodiscard]] at::Tensor by_head(const Matrix& matrix, const Matrix& like) const {
    const int64_t group = like.cols / attrs_.head_dim / kv_heads_;
    return tensor(matrix).unflatten(1, {kv_heads_, group, -1}).permute({1, 2, 0, 3});
  }
  [[nodiscard]] at::Tensor by_head(const Matrix& matrix) const { return by_head(matrix, matrix); }

  /// The tile's part of an operand with columns for each query head.
  [[nodiscard]] at::Tensor mine(const Matrix& matrix) const {
    return by_head(matrix, call_.q).slice(2, begin_, end_);
  }
  /// What the tile reaches of the keys or values, as [key heads, tokens, width].
  [[nodiscard]] at::Tensor seen(const at::Tensor& all) const {
    return all.squeeze(1).slice(1, first_key_, end_key_);
  }

  [[nodiscard]] at::Tensor product(const at::Tensor& a, const at::Tensor& b,
                                   const Scratch& part) const {
    at::Tensor out = room(part, {kv_heads_, a.size(1) * a.size(2), b.size(2)});
    return at::bmm_out(out, a.flatten(1, 2), b).unflatten(1, {a.size(1), a.size(2)});
  }

  /// A key that a query does not see scores minus infinity. There is a mask only with dropout.
  [[nodiscard]] std::pair<at::Tensor, at::Tensor> scores_and_mask(const at::Tensor& queries) const {
    const at::Tensor key = index_.slice(0, first_key_, end_key_);
    const at::Tensor query = own_keys_.slice(0, begin_, end_);
    at::Tensor positions = room(parts_.positions, {query.size(0), key.size(0)}, DType::I32);
    at::sub_out(positions, key, row_starts_.slice(0, begin_, end_));
    const at::Tensor hidden = positions.lt(0);
    hidden.logical_or_(key.gt(query));
    hidden.logical_or_(key.le(query.sub(reach_)));

    const int64_t sizes[] = {kv_heads_, queries.size(1), query.size(0), key.size(0)};
    at::Tensor mask;
    if (attrs_.dropout > 0) {
      mask = mask_of(room(parts_.mask, sizes, DType::I32).copy_(positions), mine(call_.head_keys),
                     attrs_.dropout, room(parts_.scores, sizes, DType::I32));
    }
    const at::Tensor scores = product(queries, seen(keys_).mT(), parts_.scores).mul_(scale_);
    return {cap(scores, attrs_.softcap).masked_fill_(hidden, -INFINITY), mask};
  }

  const AttentionCall& call_;
  const ops::TiledAttentionParts<Scratch>& parts_;
  AttentionAttrs attrs_;
  int64_t tokens_;
  int64_t kv_heads_;
  int64_t reach_;  ///< The most keys that a query sees.
  double scale_;
  at::Tensor keys_;
  at::Tensor values_;
  at::Tensor index_;       ///< Of each key.
  at::Tensor row_starts_;  ///< For each query, the index of its row's first key.
  at::Tensor own_keys_;    ///< And that of its own.
  int64_t begin_ = 0;      ///< The tile's first query.
  int64_t end_ = 0;
  int64_t first_key_ = 0;
  int64_t end_key_ = 0;
};

}  // namespace

void attend_in_tiles(const AttentionCall& call) {
  if (call.q.rows > 0) TiledAttention(call).forward();
}

void attend_in_tiles(const AttentionBackwardCall& call) {
  if (call.q.rows > 0) TiledAttention(forward_part(call)).backward(call);
}

}  // namespace trimtab::aten
