#pragma once

#include <vector>

#include "ops/kinds/attention.h"

namespace trimtab {

/// Of an attention op, forward or backward.
ops::AttentionShape attention_shape(const Op& op);

/// How attention on a GPU is cut into calls of ATen's flash or memory-efficient attention, and what
/// those need. ATen allocates by the head and, in padding, by the row, so a call takes only so many
/// of each.
class AttentionPieces {
 public:
  /// Operands start on multiples of this many elements, and so do their tokens and heads.
  static constexpr int64_t kAlignment = 8;
  /// Memory-efficient attention pads the logsumexp of each row to a multiple of this.
  static constexpr int64_t kLogsumexpUnit = 32;

  AttentionPieces(const ops::AttentionShape& shape, bool flash);

  [[nodiscard]] ops::GpuAttentionParts<int64_t> scratch() const;

  /// The bytes of each tensor that a piece allocates.
  [[nodiscard]] std::vector<int64_t> tensors() const;

  int64_t dim;       ///< Of a head, with padding.
  int64_t group;     ///< Query heads for each key head.
  int64_t kv_heads;  ///< In a piece, at most.
  int64_t rows;      ///< In a piece, at most.

 private:
  [[nodiscard]] bool is_aligned(const View& view) const;

  ops::AttentionShape shape_;
  bool flash_;
  bool backward_;
  int64_t tokens_;
  int64_t keys_;
  int64_t longest_row_;
};

}  // namespace trimtab
