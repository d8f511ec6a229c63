// Attention through ATen's variable-length flash and memory-efficient kernels. The host never
// learns where a row ends, so each call sees all tokens, and the starts of the rows it is to do.

#include "ops/gpu_attention.h"

#include <ATen/ops/_efficient_attention_backward.h>
#include <ATen/ops/_efficient_attention_forward.h>
#include <ATen/ops/_flash_attention_backward.h>
#include <ATen/ops/_flash_attention_forward.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/searchsorted.h>
#include <ATen/ops/where.h>

#include <cmath>

#include "kernels/aten/tensors.h"

namespace trimtab::aten {
namespace {

using enum AttentionPieces::Part;

constexpr int64_t kCausalFromTopLeft = 1;

/// Some key heads, with their query heads, of some rows. Its tensors are [tokens, heads, dim].
struct Piece {
  const Call& call;
  const AttentionPieces& sizes;
  int64_t first_kv_head;
  int64_t kv_heads;
  at::Tensor starts;  ///< Of each row, and the end of the last.
  bool has_first_row;

  [[nodiscard]] int64_t tokens() const { return call.matrices[0].rows; }
  [[nodiscard]] int64_t heads() const { return kv_heads * sizes.group; }
  [[nodiscard]] int64_t rows() const { return starts.size(0) - 1; }
  [[nodiscard]] int64_t head_dim() const { return call.attrs<AttentionAttrs>().head_dim; }
  [[nodiscard]] double scale() const { return 1 / std::sqrt(static_cast<double>(head_dim())); }
  [[nodiscard]] int64_t longest() const {
    return std::min(call.attrs<AttentionAttrs>().longest_row, tokens());
  }
  /// The keys that a query sees, its own included, if they are limited.
  [[nodiscard]] std::optional<int64_t> window() const {
    const int64_t keys = call.attrs<AttentionAttrs>().window;
    return keys > 0 ? std::optional(keys) : std::nullopt;
  }
  [[nodiscard]] at::Tensor count_to(int64_t end) const { return at::arange(end, starts.options()); }

  /// The piece's heads of an operand with `width` columns for each head.
  [[nodiscard]] at::Tensor own(const Matrix& matrix, int64_t width) const {
    const int64_t each = matrix.cols / width / (call.matrices[1].cols / head_dim());
    return tensor(matrix)
        .unflatten(1, {-1, width})
        .narrow(1, first_kv_head * each, kv_heads * each);
  }

  /// The operand itself if the libraries can read it, or else a padded copy, with each head
  /// repeated on request. They take a result and its gradient only without gaps.
  [[nodiscard]] at::Tensor read(const Matrix& matrix, std::size_t part, int64_t repeats = 1) const {
    at::Tensor source = own(matrix, head_dim());
    const auto first = reinterpret_cast<std::intptr_t>(matrix.data) / size_of(matrix.dtype);
    const bool aligned = sizes.dim == head_dim() && first % AttentionPieces::kAlignment == 0 &&
                         matrix.stride % AttentionPieces::kAlignment == 0;
    const bool bad_gaps = (part == Out || part == Dout) && !source.is_contiguous();
    if (aligned && repeats == 1 && !bad_gaps) return source;

    const int64_t cols = source.size(1) * repeats * sizes.dim;
    const at::Tensor copy = tensor(call.scratch[part].matrix(tokens(), cols, matrix.dtype))
                                .unflatten(1, {-1, repeats, sizes.dim});
    if (sizes.dim != head_dim()) copy.zero_();
    copy.narrow(3, 0, head_dim()).copy_(source.unsqueeze(2));
    return copy.flatten(1, 2);
  }

  /// Beyond the piece's rows a result holds whatever the allocator left there. Earlier tokens are
  /// kept from that, and later ones are written again by their own piece.
  void write(const Matrix& matrix, const at::Tensor& result) const {
    const int64_t width = std::min(result.size(2), head_dim());
    at::Tensor target = own(matrix, width);
    if (has_first_row) {
      target.copy_(result.narrow(2, 0, width));
    } else {
      const at::Tensor reached = count_to(tokens()).ge(starts.narrow(0, 0, 1)).view({-1, 1, 1});
      at::where_out(target, reached, result.narrow(2, 0, width), target);
    }
  }
};

template <class Body>
void for_pieces(const Call& call, bool flash, const Body& body) {
  const auto [q, k, v, row_ends] = call.operands<4>();
  if (q.rows == 0) return;
  const AttentionPieces sizes(call.op, flash);
  const at::Tensor starts =
      tensor(call.scratch[Starts].matrix(1, row_ends.rows + 1, DType::I32)).squeeze(0).zero_();
  starts.narrow(0, 1, row_ends.rows).copy_(tensor(row_ends).squeeze(1));
  const int64_t kv_heads = k.cols / call.attrs<AttentionAttrs>().head_dim;
  for (int64_t head = 0; head < kv_heads; head += sizes.kv_heads) {
    for (int64_t row = 0; row < row_ends.rows; row += sizes.rows) {
      body(Piece{call, sizes, head, std::min(sizes.kv_heads, kv_heads - head),
                 starts.slice(0, row, row + sizes.rows + 1), row == 0});
    }
  }
}

/// Told that no row has more than one token, flash attention takes its path for decoding.
int64_t flash_longest(const Piece& piece) { return std::max<int64_t>(piece.longest(), 2); }

/// Flash attention is either causal, or counts the keys on each side of a query's own.
struct FlashMask {
  bool causal;
  std::optional<int64_t> left;
  std::optional<int64_t> right;
};

FlashMask flash_mask(const Piece& piece) {
  const std::optional<int64_t> window = piece.window();
  return window ? FlashMask{false, *window - 1, 0} : FlashMask{true, {}, {}};
}

void flash_forward(const Piece& piece) {
  const FlashMask mask = flash_mask(piece);
  const auto [q, k, v, row_ends, out, logsumexp] = piece.call.operands<6>();
  const auto results = at::_flash_attention_forward(
      piece.read(q, Queries), piece.read(k, Keys), piece.read(v, Values), piece.starts,
      piece.starts, flash_longest(piece), flash_longest(piece), /*dropout_p=*/0, mask.causal,
      /*return_debug_mask=*/false, piece.scale(), mask.left, mask.right);
  piece.write(out, std::get<0>(results));
  piece.write(logsumexp, std::get<1>(results).t().unsqueeze(2));
}

void flash_backward(const Piece& piece) {
  const FlashMask mask = flash_mask(piece);
  const auto [q, k, v, row_ends, out, logsumexp, dout, dq, dk, dv] = piece.call.operands<10>();
  const at::Tensor by_head = tensor(piece.call.scratch[Logsumexp].matrix(piece.heads(), q.rows))
                                 .copy_(piece.own(logsumexp, 1).squeeze(2).t());
  const at::Tensor no_seed = at::empty({2}, by_head.options().dtype(at::kUInt64));
  const auto [dqueries, dkeys, dvalues] = at::_flash_attention_backward(
      piece.read(dout, Dout), piece.read(q, Queries), piece.read(k, Keys), piece.read(v, Values),
      piece.read(out, Out), by_head, piece.starts, piece.starts, flash_longest(piece),
      flash_longest(piece), /*dropout_p=*/0, mask.causal, no_seed, no_seed, piece.scale(),
      mask.left, mask.right);
  piece.write(dq, dqueries);
  piece.write(dk, dkeys);
  piece.write(dv, dvalues);
}

/// From memory-efficient attention's [rows, heads, places] to [tokens, heads, 1].
at::Tensor logsumexp_by_token(const Piece& piece, const at::Tensor& by_row) {
  const int64_t places = by_row.size(2);
  const at::Tensor token = piece.count_to(piece.tokens());
  const at::Tensor row =
      at::searchsorted(piece.starts.slice(0, 1), token, /*out_int32=*/true, /*right=*/true)
          .clamp_max_(piece.rows() - 1);
  token.sub_(piece.starts.index_select(0, row)).clamp_(0, places - 1).add_(row, places);
  return by_row.transpose(1, 2).flatten(0, 1).index_select(0, token).unsqueeze(2);
}

/// The way back. The library's backward counts on infinities after the end of each row.
at::Tensor logsumexp_by_row(const Piece& piece, const Matrix& logsumexp) {
  const int64_t rows = piece.rows();
  const int64_t places = round_up(piece.longest(), AttentionPieces::kLogsumexpUnit);
  const at::Tensor token = piece.starts.slice(0, 0, rows).unsqueeze(1).add(piece.count_to(places));
  const at::Tensor beyond = token.ge(piece.starts.slice(0, 1).unsqueeze(1));
  const at::Tensor gathered = piece.own(logsumexp, 1)
                                  .squeeze(2)
                                  .index_select(0, token.clamp_max_(piece.tokens() - 1).flatten());
  return tensor(piece.call.scratch[Logsumexp].matrix(rows * piece.heads(), places))
      .unflatten(0, {rows, -1})
      .copy_(gathered.unflatten(0, {rows, places}).transpose(1, 2))
      .masked_fill_(beyond.unsqueeze(1), INFINITY);
}

void efficient_forward(const Piece& piece) {
  const auto [q, k, v, row_ends, out, logsumexp] = piece.call.operands<6>();
  const int64_t group = piece.sizes.group;
  const auto results = at::_efficient_attention_forward(
      piece.read(q, Queries).unsqueeze(0), piece.read(k, Keys, group).unsqueeze(0),
      piece.read(v, Values, group).unsqueeze(0), /*bias=*/{}, piece.starts, piece.starts,
      piece.longest(), piece.longest(), /*dropout_p=*/0, kCausalFromTopLeft,
      /*compute_log_sumexp=*/true, piece.scale(), /*seqlen_k=*/{}, piece.window());
  piece.write(out, std::get<0>(results).squeeze(0));
  piece.write(logsumexp, logsumexp_by_token(piece, std::get<1>(results)));
}

void efficient_backward(const Piece& piece) {
  const auto [q, k, v, row_ends, out, logsumexp, dout, dq, dk, dv] = piece.call.operands<10>();
  const int64_t group = piece.sizes.group;
  const at::Tensor no_seed = at::empty({}, at::kLong);
  const auto [dqueries, dkeys, dvalues, dbias] = at::_efficient_attention_backward(
      piece.read(dout, Dout).unsqueeze(0), piece.read(q, Queries).unsqueeze(0),
      piece.read(k, Keys, group).unsqueeze(0), piece.read(v, Values, group).unsqueeze(0),
      /*bias=*/{}, piece.read(out, Out).unsqueeze(0), piece.starts, piece.starts, piece.longest(),
      piece.longest(), logsumexp_by_row(piece, logsumexp), /*dropout_p=*/0, no_seed, no_seed,
      kCausalFromTopLeft, /*bias_requires_grad=*/false, piece.scale(), /*num_splits_key=*/{},
      piece.window());
  piece.write(dq, dqueries.squeeze(0));
  piece.write(dk, dkeys.squeeze(0).unflatten(1, {-1, group}).sum(2));
  piece.write(dv, dvalues.squeeze(0).unflatten(1, {-1, group}).sum(2));
}

template <bool kHasFlash>
void attend(const Call& call) {
  const bool backward = call.op.kind == OpKind::AttentionBackward;
  if (call.head_keys()) {
    attend_with_dropout(call);
  } else if (kHasFlash && flash_takes(call.op)) {
    for_pieces(call, /*flash=*/true, backward ? flash_backward : flash_forward);
  } else {
    for_pieces(call, /*flash=*/false, backward ? efficient_backward : efficient_forward);
  }
}

}  // namespace

void add_gpu_attention_kernels(KernelSet& set, bool flash) {
  set[OpKind::Attention] = set[OpKind::AttentionBackward] = flash ? attend<true> : attend<false>;
}

}  // namespace trimtab::aten
