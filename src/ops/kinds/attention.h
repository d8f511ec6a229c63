#pragma once

#include <cmath>

#include "ops/cpu_tiles.h"
#include "ops/definition.h"

namespace trimtab {

struct AttentionAttrs {
  int64_t head_dim;
  int64_t longest_row;
  int64_t window = 0;  ///< If positive, a query sees only this many keys, its own included.
  float dropout = 0;   ///< The probability that a weight is dropped, after the softmax.
  float scale = 0;     ///< Of the scores; 0 for one over the root of head_dim.
  float softcap = 0;   ///< If positive, a score s becomes softcap tanh(s / softcap).

  [[nodiscard]] double score_scale() const {
    return scale > 0 ? scale : 1 / std::sqrt(static_cast<double>(head_dim));
  }
};

namespace ops {

template <class T>
struct CpuAttentionParts {
  T keys = part<T>("keys");
  T values = part<T>("values");
  T strips = part<T>("strips");
  T scores = part<T>("scores");
  T sums = part<T>("sums");
  T key_rows = part<T>("key_rows");
  T block = part<T>("block");
  T dscores = part<T>("dscores");
  T dkeys = part<T>("dkeys");
  T dvalues = part<T>("dvalues");
};

template <class T>
struct AtenAttentionParts {
  T mask = part<T>("mask");
  T q = part<T>("q");
  T k = part<T>("k");
  T v = part<T>("v");
  T out = part<T>("out");
  T dout = part<T>("dout");
  T dk = part<T>("dk");
  T dv = part<T>("dv");
};

template <class T>
struct TiledAttentionParts {
  T queries = part<T>("queries");
  T keys = part<T>("keys");
  T values = part<T>("values");
  T mask = part<T>("mask");
  T scores = part<T>("scores");
  T positions = part<T>("positions");
  T slopes = part<T>("slopes");
  T dout = part<T>("dout");
  T dscores = part<T>("dscores");
  T dkeys = part<T>("dkeys");
  T dvalues = part<T>("dvalues");
};

template <class T>
struct GpuAttentionParts {
  T starts = part<T>("starts");
  T q = part<T>("q");
  T k = part<T>("k");
  T v = part<T>("v");
  T out = part<T>("out");
  T dout = part<T>("dout");
  T logsumexp = part<T>("logsumexp");
};

/// An op has the parts of one of the four ways to work it out.
template <class T>
struct AttentionParts {
  CpuAttentionParts<T> cpu = {};
  AtenAttentionParts<T> aten = {};
  TiledAttentionParts<T> tiled = {};
  GpuAttentionParts<T> gpu = {};
};

struct AttentionWorkspace {
  AttentionParts<int64_t> parts;
  int64_t library_bytes = 0;
};

/// What the workspace of the forward or the backward follows from.
struct AttentionShape {
  AttentionAttrs attrs;
  View q;
  View k;
  View v;
  View row_ends;
  View key_ends;
  View out;
  View dout;  ///< Left out in the forward.

  static AttentionShape of(const auto& op) {
    AttentionShape shape{op.attrs, op.q, op.k, op.v, op.row_ends, op.key_ends, op.out};
    if constexpr (requires { op.dout; }) shape.dout = op.dout;
    return shape;
  }

  /// Whether flash attention takes the dtype and head size, on every GPU from sm_80.
  [[nodiscard]] bool flash_takes() const {
    return q.dtype != DType::F32 && (attrs.head_dim <= 192 || attrs.head_dim == 256);
  }
  /// Memory-efficient attention has such offsets into the keys, or their copy for each query head.
  [[nodiscard]] bool exceeds_32_bits() const {
    const int64_t repeated = q.cols / k.cols * attrs.head_dim;
    return k.rows.capacity * std::max({k.stride, v.stride, repeated}) > INT32_MAX;
  }
  /// No library's attention takes a given dropout mask, or a soft cap. Only a GPU's take more keys
  /// than queries, and of those only flash attention is sound with a window too.
  [[nodiscard]] bool beyond_libraries(Device device) const {
    if (attrs.dropout > 0 || attrs.softcap > 0) return true;
    if (device != Device::Cpu && !flash_takes() && exceeds_32_bits()) return true;
    const bool surely_flash = q.dtype == DType::BF16 && flash_takes();
    return key_ends && (device == Device::Cpu || (attrs.window > 0 && !surely_flash));
  }

  [[nodiscard]] AttentionWorkspace workspace(const Target& target) const {
    if (!is_aten(target)) return {{.cpu = by_cpu_set(target.threads)}};
    if (beyond_libraries(target.device)) return in_tiles(target.device);
    return target.device == Device::Cpu ? by_aten(target.threads) : on_gpu();
  }

 private:
  /// The most keys that so many neighbouring queries see between them.
  [[nodiscard]] int64_t keys_seen(int64_t queries) const {
    return attrs.window > 0 ? std::min(attrs.longest_row, attrs.window + queries - 1)
                            : attrs.longest_row;
  }
  [[nodiscard]] int64_t if_backward(int64_t floats) const { return dout ? floats : 0; }

  [[nodiscard]] CpuAttentionParts<int64_t> by_cpu_set(int64_t threads) const {
    using namespace cpu_tile;
    const int64_t dim = round_up(attrs.head_dim, kWidestPanel);
    const int64_t span = std::min(kSpan, attrs.longest_row);
    const int64_t block = std::min(queries(attrs.longest_row), span);
    const int64_t panels = shares(threads, dim * round_up(span, kWidestPanel));
    const int64_t scores = shares(threads, block * padded_stride(span));
    // Narrow queries are copied, and in the backward narrow weights too.
    const int64_t strips = std::max(block * padded_stride(attrs.head_dim),
                                    if_backward(span * padded_stride(ceil_div(block, 2))));
    const int64_t per_head = if_backward(k.rows.capacity * q.cols);
    return {.keys = panels,
            .values = panels,
            .strips = q.dtype == DType::F32 ? 0 : shares(threads, strips),
            .scores = scores,
            .sums = shares(threads, span * attrs.head_dim),
            .key_rows = if_backward(panels),
            .block = if_backward(shares(threads, dim * block)),
            .dscores = if_backward(scores),
            .dkeys = per_head,
            .dvalues = per_head};
  }

  /// ATen's attention runs on fp32 copies of one row, and allocates its own results.
  [[nodiscard]] AttentionWorkspace by_aten(int64_t threads) const {
    const int64_t row = attrs.longest_row;
    const int64_t of_q = row * q.cols;
    const int64_t of_k = row * k.cols;
    // Each thread of the library keeps blocks of at most 256 queries by 512 keys.
    const int64_t blocks =
        threads * std::min<int64_t>(row, 256) * (std::min<int64_t>(row, 512) + attrs.head_dim);
    const int64_t statistics = of_q / attrs.head_dim;
    const int64_t queries = std::min(row, tile::kAtenRows);
    const int64_t sums = attrs.window > 0 ? if_backward(of_k) : 0;
    const AtenAttentionParts<int64_t> parts{
        .mask = attrs.window > 0 ? queries * keys_seen(queries) : 0,
        .q = of_q,
        .k = of_k,
        .v = of_k,
        .out = if_backward(of_q),
        .dout = if_backward(of_q),
        .dk = sums,
        .dv = sums};
    return {{.aten = parts}, 4 * (of_q + statistics + blocks + if_backward(2 * of_k + blocks))};
  }

  /// The aten set works out the weights of all heads for a tile of queries at a time.
  [[nodiscard]] AttentionWorkspace in_tiles(Device device) const {
    const int64_t tokens = q.rows.capacity;
    const int64_t heads = q.cols / attrs.head_dim;
    const int64_t keys = k.rows.capacity;
    const int64_t reach = key_ends ? keys : keys_seen(1);
    const int64_t queries =
        std::clamp<int64_t>(block_elements(device) / (heads * (reach + tile::kAtenRows)), 1,
                            std::min(tokens, tile::kAtenRows));
    const int64_t pairs = queries * std::min(keys, reach + queries - 1);
    const int64_t block = queries * q.cols;
    const int64_t all = keys * k.cols;
    const TiledAttentionParts<int64_t> parts{
        .queries = block,
        .keys = all,
        .values = all,
        .mask = attrs.dropout > 0 ? heads * pairs : 0,
        .scores = heads * pairs,
        .positions = pairs,
        .slopes = attrs.softcap > 0 ? if_backward(heads * pairs) : 0,
        .dout = if_backward(block),
        .dscores = if_backward(heads * pairs),
        .dkeys = if_backward(all),
        .dvalues = if_backward(all)};
    // What a query does not see, integers that place each token in its row, and sums for each head.
    int64_t library_bytes = 0;
    for (const int64_t bytes :
         {pairs, pairs, 4 * tokens, 4 * tokens, 4 * tokens, 4 * tokens + 4, 4 * tokens, 4 * tokens,
          4 * keys, 4 * heads * queries, 4 * heads * queries})
      library_bytes += tensor_bytes(bytes, device);
    return {{.tiled = parts}, library_bytes};
  }

  /// In gpu_attention.cpp, beside the pieces that a GPU's libraries are called on.
  [[nodiscard]] AttentionWorkspace on_gpu() const;
};

/// Causal attention within each packed row. Heads share keys and values in groups. Dropout masks a
/// query's weights by its head's own of the head_keys, with the positions in the row for channels.
///
/// With `key_ends`, rows end there among the keys and values, and a row's queries are its last
/// tokens. The longest row then counts keys.
struct Attention : Definition {
  static constexpr std::string_view kName = "attention";
  using Attrs = AttentionAttrs;
  template <class T>
  struct Operands {
    T q = operand<T>("q", Read);
    T k = operand<T>("k", Read);
    T v = operand<T>("v", Read);
    T row_ends = operand<T>("row_ends", Read);
    T out = operand<T>("out", Write);
    T logsumexp = operand<T>("logsumexp", Write);
    T head_keys = operand<T>("head_keys", Read, kOptional);
    T key_ends = operand<T>("key_ends", Read, kOptional);
  };
  template <class T>
  using Parts = AttentionParts<T>;

  static void check(const auto& op) {
    const auto [head_dim, longest_row, window, dropout, scale, softcap] = op.attrs;
    const Extent tokens = op.q.rows;
    require(
        head_dim > 0 && op.k.cols > 0 && op.k.cols % head_dim == 0 && op.q.cols % op.k.cols == 0,
        "q and k must hold whole heads, and k's must divide q's",
        {{"q.cols", op.q.cols}, {"k.cols", op.k.cols}, {"head_dim", head_dim}});
    require(longest_row > 0 && longest_row <= op.k.rows.capacity,
            "the longest row must fit the token capacity",
            {{"longest_row", longest_row}, {"capacity", op.k.rows.capacity}});
    expect_real("q", op.q);
    expect("k", op.k, op.q.dtype, op.key_ends ? op.k.rows : tokens, op.k.cols);
    expect_like("v", op.v, op.k);
    expect("row_ends", op.row_ends, DType::I32, {op.row_ends.rows.capacity, Symbol::Rows}, 1);
    expect_like("key_ends", op.key_ends, op.row_ends);
    expect_like("out", op.out, op.q);
    expect("logsumexp", op.logsumexp, DType::F32, tokens, op.q.cols / head_dim);
    expect_probability(dropout);
    require(static_cast<bool>(op.head_keys) == (dropout > 0), "dropout and head_keys come together",
            {{"dropout", dropout}, {"head_keys.cols", op.head_keys.cols}});
    expect("head_keys", op.head_keys, DType::I32, tokens, 2 * op.logsumexp.cols);
  }

  static Parts<int64_t> scratch(const auto& op, const Target& target) {
    return AttentionShape::of(op).workspace(target).parts;
  }
  static int64_t library_bytes(const auto& op, const Target& target) {
    return AttentionShape::of(op).workspace(target).library_bytes;
  }

  static double product_flops(int products, const auto& op, const Batch& batch) {
    const int64_t window = op.attrs.window;
    const int64_t pairs = window > 0 ? std::min(batch.pairs, batch.tokens * window) : batch.pairs;
    return 2.0 * products * static_cast<double>(pairs) * static_cast<double>(op.q.cols);
  }
  static double flops(const auto& op, const Batch& batch) { return product_flops(2, op, batch); }
};

struct AttentionBackward : Attention {
  static constexpr std::string_view kName = "attention_backward";
  template <class T>
  struct Operands {
    T q = operand<T>("q", Read);
    T k = operand<T>("k", Read);
    T v = operand<T>("v", Read);
    T row_ends = operand<T>("row_ends", Read);
    T out = operand<T>("out", Read);
    T logsumexp = operand<T>("logsumexp", Read);
    T dout = operand<T>("dout", Read);
    T dq = operand<T>("dq", Write);
    T dk = operand<T>("dk", Write);
    T dv = operand<T>("dv", Write);
    T head_keys = operand<T>("head_keys", Read, kOptional);
    T key_ends = operand<T>("key_ends", Read, kOptional);
  };

  static void check(const auto& op) {
    Attention::check(op);
    expect_like("dout", op.dout, op.out);
    expect_like("dq", op.dq, op.q);
    expect_like("dk", op.dk, op.k);
    expect_like("dv", op.dv, op.v);
  }
  /// It has four products, and computes the scores again.
  static double flops(const auto& op, const Batch& batch) { return product_flops(5, op, batch); }
};

}  // namespace ops
}  // namespace trimtab
