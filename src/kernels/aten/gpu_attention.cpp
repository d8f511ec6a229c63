// Attention through ATen's variable-length flash and memory-efficient kernels. The host never
// learns where a row ends, so each call sees all tokens, and the starts of the rows it is to do.
// Both libraries take absolute starts, which need not begin at 0.
//
// What they accept and allocate was read in PyTorch's flash_attn/flash_api.cpp, attention.cu,
// attention_backward.cu and mem_eff_attention/, in snapshots not known to be the pinned release.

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
#include "kernels/aten/tiled_attention.h"
#include "trimtab/error.h"

namespace trimtab::aten {
namespace {

constexpr int64_t kCausalFromTopLeft = 1;
constexpr int64_t kCausalFromBottomRight = 2;

/// Some key heads, with their query heads, of some rows. Its tensors are [tokens, heads, dim].
struct Piece {
  const AttentionCall& call;
  const AttentionPieces& sizes;
  int64_t first_kv_head;
  int64_t kv_heads;
  at::Tensor starts;  ///< Of each row, and the end of the last.
  at::Tensor key_starts;
  bool has_first_row;

  [[nodiscard]] int64_t tokens() const { return call.q.rows; }
  [[nodiscard]] int64_t heads() const { return kv_heads * sizes.group; }
  [[nodiscard]] int64_t rows() const { return starts.size(0) - 1; }
  [[nodiscard]] int64_t head_dim() const { return call.attrs.head_dim; }
  [[nodiscard]] double scale() const { return call.attrs.score_scale(); }
  [[nodiscard]] int64_t longest() const { return std::min(call.attrs.longest_row, tokens()); }
  [[nodiscard]] int64_t most_keys() const { return std::min(call.attrs.longest_row, call.k.rows); }
  [[nodiscard]] int64_t efficient_mask() const {
    return call.key_ends ? kCausalFromBottomRight : kCausalFromTopLeft;
  }
  /// The keys that a query sees, its own included, if they are limited.
  [[nodiscard]] std::optional<int64_t> window() const {
    const int64_t keys = call.attrs.window;
    return keys > 0 ? std::optional(keys) : std::nullopt;
  }
  [[nodiscard]] at::Tensor count_to(int64_t end) const { return at::arange(end, starts.options()); }

  /// The piece's heads of an operand with `width` columns for each head.
  [[nodiscard]] at::Tensor own(const Matrix& matrix, int64_t width) const {
    const int64_t each = matrix.cols / width / (call.k.cols / head_dim());
    return tensor(matrix)
        .unflatten(1, {-1, width})
        .narrow(1, first_kv_head * each, kv_heads * each);
  }

  /// The operand itself if the libraries can read it, or else a padded copy, with each head
  /// repeated on request.
  [[nodiscard]] at::Tensor read(const Matrix& matrix, const Scratch& part, int64_t repeats,
                                bool dense) const {
    at::Tensor source = own(matrix, head_dim());
    const auto first = reinterpret_cast<std::intptr_t>(matrix.data) / size_of(matrix.dtype);
    const bool aligned = sizes.dim == head_dim() && first % AttentionPieces::kAlignment == 0 &&
                         matrix.stride % AttentionPieces::kAlignment == 0;
    if (aligned && repeats == 1 && (!dense || source.is_contiguous())) return source;

    const int64_t cols = source.size(1) * repeats * sizes.dim;
    const at::Tensor copy =
        tensor(part.matrix(matrix.rows, cols, matrix.dtype)).unflatten(1, {-1, repeats, sizes.dim});
    if (sizes.dim != head_dim()) copy.zero_();
    copy.narrow(3, 0, head_dim()).copy_(source.unsqueeze(2));
    return copy.flatten(1, 2);
  }

  [[nodiscard]] const ops::GpuAttentionParts<Scratch>& parts() const { return call.scratch.gpu; }
  [[nodiscard]] at::Tensor queries() const { return read(call.q, parts().q, 1, /*dense=*/false); }
  [[nodiscard]] at::Tensor keys(int64_t repeats = 1) const {
    return read(call.k, parts().k, repeats, /*dense=*/false);
  }
  [[nodiscard]] at::Tensor values(int64_t repeats = 1) const {
    return read(call.v, parts().v, repeats, /*dense=*/false);
  }
  /// The libraries take a result and its gradient only without gaps.
  [[nodiscard]] at::Tensor result() const { return read(call.out, parts().out, 1, /*dense=*/true); }
  [[nodiscard]] at::Tensor gradient(const Matrix& dout) const {
    return read(dout, parts().dout, 1, /*dense=*/true);
  }

  /// Beyond the piece's rows a result holds whatever the allocator left there. Earlier tokens are
  /// kept from that, and later ones are written again by their own piece.
  void write(const Matrix& matrix, const at::Tensor& found, const at::Tensor& from) const {
    const int64_t width = std::min(found.size(2), head_dim());
    at::Tensor target = own(matrix, width);
    if (has_first_row) {
      target.copy_(found.narrow(2, 0, width));
    } else {
      const at::Tensor reached = count_to(matrix.rows).ge(from.narrow(0, 0, 1)).view({-1, 1, 1});
      at::where_out(target, reached, found.narrow(2, 0, width), target);
    }
  }
  void write(const Matrix& matrix, const at::Tensor& found) const { write(matrix, found, starts); }
};

template <class Body>
void for_pieces(const AttentionCall& call, bool flash, const Body& body) {
  if (call.q.rows == 0) return;
  const AttentionPieces sizes(attention_shape(*call.op), flash);
  const int64_t rows = call.row_ends.rows;
  const at::Tensor starts =
      tensor(call.scratch.gpu.starts.matrix(call.key_ends ? 2 : 1, rows + 1, DType::I32)).zero_();
  starts[0].narrow(0, 1, rows).copy_(tensor(call.row_ends).squeeze(1));
  if (call.key_ends) starts[1].narrow(0, 1, rows).copy_(tensor(call.key_ends).squeeze(1));
  const int64_t kv_heads = call.k.cols / call.attrs.head_dim;
  for (int64_t head = 0; head < kv_heads; head += sizes.kv_heads) {
    for (int64_t row = 0; row < rows; row += sizes.rows) {
      const at::Tensor own = starts.slice(1, row, row + sizes.rows + 1);
      body(Piece{call, sizes, head, std::min(sizes.kv_heads, kv_heads - head), own[0], own[-1],
                 row == 0});
    }
  }
}

/// Told that no row has more than one token, flash attention takes its path for decoding.
int64_t flash_longest(int64_t tokens) { return std::max<int64_t>(tokens, 2); }

/// Flash attention is either causal, or counts the keys on each side of a query's own. Both ways, a
/// row's last query goes with its last key.
struct FlashMask {
  bool causal;
  std::optional<int64_t> left;
  std::optional<int64_t> right;
};

FlashMask flash_mask(const Piece& piece) {
  const std::optional<int64_t> window = piece.window();
  return window ? FlashMask{false, *window - 1, 0} : FlashMask{true, {}, {}};
}

/// Flash attention needs sm_80, and heads padded to a multiple of 8. It does not check alignment.
/// Its logsumexp is [heads, tokens].
void flash_forward(const Piece& piece) {
  const FlashMask mask = flash_mask(piece);
  const auto results = at::_flash_attention_forward(
      piece.queries(), piece.keys(), piece.values(), piece.starts, piece.key_starts,
      flash_longest(piece.longest()), flash_longest(piece.most_keys()), /*dropout_p=*/0,
      mask.causal,
      /*return_debug_mask=*/false, piece.scale(), mask.left, mask.right);
  piece.write(piece.call.out, std::get<0>(results));
  piece.write(piece.call.logsumexp, std::get<1>(results).t().unsqueeze(2));
}

/// It sums dq with atomics, so in no fixed order. It reads the seed only with dropout.
void flash_backward(const Piece& piece, const AttentionBackwardCall& call) {
  const FlashMask mask = flash_mask(piece);
  const at::Tensor by_head = tensor(piece.parts().logsumexp.matrix(piece.heads(), call.q.rows))
                                 .copy_(piece.own(call.logsumexp, 1).squeeze(2).t());
  const at::Tensor no_seed = at::empty({2}, by_head.options().dtype(at::kUInt64));
  const auto [dqueries, dkeys, dvalues] = at::_flash_attention_backward(
      piece.gradient(call.dout), piece.queries(), piece.keys(), piece.values(), piece.result(),
      by_head, piece.starts, piece.key_starts, flash_longest(piece.longest()),
      flash_longest(piece.most_keys()),
      /*dropout_p=*/0, mask.causal, no_seed, no_seed, piece.scale(), mask.left, mask.right);
  piece.write(call.dq, dqueries);
  piece.write(call.dk, dkeys, piece.key_starts);
  piece.write(call.dv, dvalues, piece.key_starts);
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
  return tensor(piece.parts().logsumexp.matrix(rows * piece.heads(), places))
      .unflatten(0, {rows, -1})
      .copy_(gathered.unflatten(0, {rows, places}).transpose(1, 2))
      .masked_fill_(beyond.unsqueeze(1), INFINITY);
}

/// Its window needs the causal mask and, unlike flash attention's, counts the query's own key.
void efficient_forward(const Piece& piece) {
  const int64_t group = piece.sizes.group;
  const auto results = at::_efficient_attention_forward(
      piece.queries().unsqueeze(0), piece.keys(group).unsqueeze(0),
      piece.values(group).unsqueeze(0), /*bias=*/{}, piece.starts, piece.key_starts,
      piece.longest(), piece.most_keys(), /*dropout_p=*/0, piece.efficient_mask(),
      /*compute_log_sumexp=*/true, piece.scale(), /*seqlen_k=*/{}, piece.window());
  piece.write(piece.call.out, std::get<0>(results).squeeze(0));
  piece.write(piece.call.logsumexp, logsumexp_by_token(piece, std::get<1>(results)));
}

/// The longest row must not exceed the tokens.
void efficient_backward(const Piece& piece, const AttentionBackwardCall& call) {
  const int64_t group = piece.sizes.group;
  const at::Tensor no_seed = at::empty({}, at::kLong);
  const auto [dqueries, dkeys, dvalues, dbias] = at::_efficient_attention_backward(
      piece.gradient(call.dout).unsqueeze(0), piece.queries().unsqueeze(0),
      piece.keys(group).unsqueeze(0), piece.values(group).unsqueeze(0),
      /*bias=*/{}, piece.result().unsqueeze(0), piece.starts, piece.key_starts, piece.longest(),
      piece.most_keys(), logsumexp_by_row(piece, call.logsumexp), /*dropout_p=*/0, no_seed, no_seed,
      piece.efficient_mask(), /*bias_requires_grad=*/false, piece.scale(), /*num_splits_key=*/{},
      piece.window());
  piece.write(call.dq, dqueries.squeeze(0));
  piece.write(call.dk, dkeys.squeeze(0).unflatten(1, {-1, group}).sum(2), piece.key_starts);
  piece.write(call.dv, dvalues.squeeze(0).unflatten(1, {-1, group}).sum(2), piece.key_starts);
}

template <bool kHasFlash>
bool by_flash(const Context& context) {
  const ops::AttentionShape shape = attention_shape(*context.op);
  if (!kHasFlash && shape.exceeds_32_bits())
    throw Error("a row of this length needs a GPU of sm_80 or later, or fp32");
  return kHasFlash && shape.flash_takes();
}

template <bool kHasFlash>
void attention(const AttentionCall& call) {
  if (attention_shape(*call.op).beyond_libraries(Device::Cuda)) {
    attend_in_tiles(call);
    return;
  }
  const bool flash = by_flash<kHasFlash>(call);
  for_pieces(call, flash, flash ? flash_forward : efficient_forward);
}

template <bool kHasFlash>
void attention_backward(const AttentionBackwardCall& call) {
  if (attention_shape(*call.op).beyond_libraries(Device::Cuda)) {
    attend_in_tiles(call);
    return;
  }
  const bool flash = by_flash<kHasFlash>(call);
  for_pieces(forward_part(call), flash, [&](const Piece& piece) {
    flash ? flash_backward(piece, call) : efficient_backward(piece, call);
  });
}

}  // namespace

void add_gpu_attention_kernels(KernelSet& set, bool flash) {
  set.add<ops::Attention>(flash ? attention<true> : attention<false>);
  set.add<ops::AttentionBackward>(flash ? attention_backward<true> : attention_backward<false>);
}

}  // namespace trimtab::aten
