#include "ops/gpu_attention.h"

#include <algorithm>

namespace trimtab {
namespace {

/// Elements in the queries of a piece, unless one group of heads has more. Either library's
/// backward then allocates about 300 MiB, and still has several blocks for each multiprocessor.
constexpr int64_t kFlashElements = int64_t{24} * 1024 * 1024;
constexpr int64_t kEfficientElements = int64_t{8} * 1024 * 1024;
/// The backward of both works in blocks of at most this many queries.
constexpr int64_t kQueryBlock = 128;
/// Rows are a dimension of the libraries' grids.
constexpr int64_t kGridLimit = 65535;

}  // namespace

ops::AttentionShape attention_shape(const Op& op) {
  return op.is<ops::Attention>() ? ops::AttentionShape::of(op.as<ops::Attention>())
                                 : ops::AttentionShape::of(op.as<ops::AttentionBackward>());
}

ops::AttentionWorkspace ops::AttentionShape::on_gpu() const {
  const auto with = [&](bool flash) {
    const AttentionPieces pieces(*this, flash);
    AttentionWorkspace needed{{.gpu = pieces.scratch()}};
    for (const int64_t bytes : pieces.tensors())
      needed.library_bytes += tensor_bytes(bytes, Device::Cuda);
    return needed;
  };
  const bool flash = flash_takes();
  AttentionWorkspace needed = with(flash);
  if (!flash || q.dtype != DType::F16) return needed;
  // A plan does not know its GPU, and those before sm_80 have fp16 but no flash attention.
  AttentionWorkspace older = with(false);
  const auto floats = fields_of(needed.parts);
  std::ranges::transform(floats, fields_of(older.parts), floats.begin(), std::ranges::max);
  needed.library_bytes = std::max(needed.library_bytes, older.library_bytes);
  return needed;
}

AttentionPieces::AttentionPieces(const ops::AttentionShape& shape, bool flash)
    : shape_(shape),
      flash_(flash),
      backward_(shape.dout),
      tokens_(shape.q.rows.capacity),
      keys_(shape.k.rows.capacity),
      longest_row_(shape.attrs.longest_row) {
  const int64_t head_dim = shape.attrs.head_dim;
  dim = round_up(head_dim, kAlignment);
  group = shape.q.cols / shape.k.cols;

  const int64_t all = shape.k.cols / head_dim;
  // Flash's forward allocates nothing for keys that it can read where they lie.
  const bool by_queries = flash && !backward_ && is_aligned(shape.k) && is_aligned(shape.v);
  const int64_t fitting = (flash ? kFlashElements : kEfficientElements) /
                          ((by_queries ? tokens_ : keys_) * group * dim);
  kv_heads = ceil_div(all, ceil_div(all, std::max<int64_t>(1, fitting)));

  // Flash's backward pads each row by a block, and the other library pads it to the longest.
  rows = kGridLimit;
  if (flash && backward_) rows = std::max<int64_t>(8, tokens_ / (2 * kQueryBlock));
  if (!flash) rows = std::max<int64_t>(1, 2 * tokens_ / round_up(longest_row_, kQueryBlock));
  rows = std::min({rows, kGridLimit, shape.row_ends.rows.capacity});
}

bool AttentionPieces::is_aligned(const View& view) const {
  return dim == shape_.attrs.head_dim && view.offset % kAlignment == 0 &&
         view.stride % kAlignment == 0;
}

ops::GpuAttentionParts<int64_t> AttentionPieces::scratch() const {
  const int64_t heads = kv_heads * group;
  const auto dense = [&](const View& view) {
    return is_aligned(view) && view.stride == heads * dim;
  };
  const auto copy = [&](bool as_it_is, int64_t count) {
    return as_it_is ? 0 : count * dim * size_of(shape_.q.dtype) / 4;
  };
  // Memory-efficient attention needs a key and value head for each query head.
  const bool shared = flash_ || group == 1;
  ops::GpuAttentionParts<int64_t> parts{
      .starts = (shape_.key_ends ? 2 : 1) * (shape_.row_ends.rows.capacity + 1),
      .q = copy(is_aligned(shape_.q), tokens_ * heads),
      .k = copy(shared && is_aligned(shape_.k), keys_ * (shared ? kv_heads : heads)),
      .v = copy(shared && is_aligned(shape_.v), keys_ * (shared ? kv_heads : heads))};
  if (!backward_) return parts;
  const int64_t places = flash_ ? tokens_ : rows * round_up(longest_row_, kLogsumexpUnit);
  parts.out = copy(dense(shape_.out), tokens_ * heads);
  parts.dout = copy(dense(shape_.dout), tokens_ * heads);
  parts.logsumexp = heads * places;
  return parts;
}

std::vector<int64_t> AttentionPieces::tensors() const {
  const int64_t size = size_of(shape_.q.dtype);
  const int64_t heads = kv_heads * group;
  const int64_t q = tokens_ * heads * dim;
  const int64_t k = keys_ * kv_heads * dim;
  const int64_t repeated = size * k * group;  // the bytes of dk or dv for each query head
  const int64_t statistics = 4 * tokens_ * heads;
  const int64_t indices = 32 * keys_;  // the few integers for each token that place it in a row
  if (flash_ && !backward_) return {size * q, statistics, indices};
  // Flash's backward allocates dq, dk and dv; an fp32 row sum and an fp32 dq, both padded; and with
  // grouped heads, dk and dv again for each query head.
  if (flash_) {
    const int64_t padded = 4 * (tokens_ + kQueryBlock * rows) * heads;
    const int64_t ungrouped = group == 1 ? 0 : repeated;
    const int64_t accumulator = padded * round_up(dim, dim <= 128 ? 32 : 64);
    return {size * q, size * k, size * k, padded, accumulator, ungrouped, ungrouped, indices};
  }

  const int64_t places = rows * round_up(longest_row_, kLogsumexpUnit);
  const int64_t logsumexp = 4 * places * heads;
  // In a narrow dtype the forward may keep an fp32 output. The backward's row sum takes up to three
  // fp32 tensors of the queries' size.
  const int64_t widened = size == 4 ? 0 : 4 * q;
  if (!backward_) return {size * q, widened, logsumexp, logsumexp, statistics, indices};
  // Tiles of dq, with a lock for 64 by 64 elements; in a narrow dtype also of dk and dv, for each
  // split of the keys.
  const int64_t dq_tiles = rows * heads * round_up(longest_row_, kQueryBlock) * round_up(dim, 64);
  const int64_t splits = size == 4 ? 0 : std::max<int64_t>(200, rows * heads);
  const int64_t tiles = 4 * (dq_tiles + dq_tiles / 1024 + 2 * splits * 64 * round_up(dim, 128));
  return {size * q,   repeated,   repeated, widened,   widened,     std::max(4 * q, size * k),
          statistics, statistics, tiles,    logsumexp, 16 * places, indices};
}

}  // namespace trimtab
