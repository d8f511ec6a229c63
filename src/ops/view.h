#pragma once

#include <cstdint>

#include "core/dtype.h"

namespace trimtab {

/// A count that is known only when a micro-batch runs. `TokenShare` is a rank's equal share of the
/// tokens of its tensor group. In `SequenceTokens`, a prefix that sequences share counts for each.
///
/// The rest are for a tile of a long row, where SequenceTokens are those of its round: the tiles
/// that the ranks of a context group take side by side. See model/long_row.h.
enum class Symbol : std::uint8_t {
  None,
  Tokens,
  Supervised,
  Rows,
  TokenShare,
  SequenceTokens,
  Stored,      ///< All the rows of a table.
  Keys,        ///< From the sequence's start to the tile's end.
  WindowKeys,  ///< From the first in the round's window to the tile's end.
  WindowSpan,  ///< From there to the round's end.
  Halo,        ///< The tokens before the round that a convolution reaches.
  Extended,    ///< Those and the round's.
};

/// The row of its buffer at which a view starts, if that is known only when a tile runs.
enum class Start : std::uint8_t {
  None,
  First,
  // In a table with a row for each token. One that layers share holds all sequences of a pair.
  Round,
  Window,
  SharedSequence,
  SharedRound,
  // In a copy of the window, in the round, and in the round with its halo.
  RoundInWindow,
  OwnTile,
  AfterHalo,
  NextHalo,
  // In a table with a halo, or a row, for each round.
  History,
  NextHistory,
  State,
  NextState,
  // In a table with a row for each sequence, or each tile of the rank's.
  Sequence,
  Tile,
  NextInput,
  NextGradient,
  LastOutput,
};
inline constexpr std::size_t kStarts = static_cast<std::size_t>(Start::LastOutput) + 1;

/// A set of ranks, as one of them sees it. `KeyValue` is those of its tensor group that hold the
/// same key and value head. `Expert` and `ExpertData` divide the data axis: the first are the ranks
/// with the other experts, and the second those with the same. `Context` is a part of the data axis
/// too.
enum class Axis : std::uint8_t { Data, Tensor, KeyValue, World, Expert, ExpertData, Context };
inline constexpr std::size_t kAxes = 7;

/// A size: fixed, or a symbol with the most that it can be.
struct Extent {
  int64_t capacity = 0;
  Symbol symbol = Symbol::None;

  [[nodiscard]] bool fixed() const { return symbol == Symbol::None; }
  bool operator==(const Extent&) const = default;
};

using BufferId = std::int32_t;
inline constexpr BufferId kNoBuffer = -1;

/// A row-major matrix inside a buffer; by default, an operand that is left out.
///
/// A buffer with symbolic rows is viewed in column ranges that span all its rows. A fixed buffer
/// is one long row, viewed in contiguous pieces. Either way a view covers one interval,
/// [offset, offset + span()), of its buffer's width, which is what the verifier reasons about.
///
/// All ranks run the same program. A view that is one of several `parts` starts `index % parts`
/// times `part_stride` further on, for the rank's index along `axis`, and so names each rank's own.
///
/// A view with a `start` has only some rows of its buffer. The checks count it as all of them.
struct View {
  BufferId buffer = kNoBuffer;
  DType dtype = DType::F32;
  int64_t offset = 0;
  Extent rows;
  int64_t cols = 0;
  int64_t stride = 0;
  int parts = 1;
  int64_t part_stride = 0;
  Axis axis = Axis::Data;
  Start start = Start::None;

  explicit operator bool() const { return buffer != kNoBuffer; }
  bool operator==(const View&) const = default;

  [[nodiscard]] int64_t span() const { return rows.fixed() ? rows.capacity * cols : cols; }

  /// Where the last rank's view ends.
  [[nodiscard]] int64_t reach() const { return offset + (parts - 1) * part_stride + span(); }

  [[nodiscard]] bool moves_with(const View& other) const {
    return parts == other.parts && part_stride == other.part_stride && axis == other.axis;
  }

  /// Whether the two may overlap on any rank.
  [[nodiscard]] bool overlaps(const View& other) const {
    if (buffer != other.buffer) return false;
    if (!moves_with(other)) return offset < other.reach() && other.offset < reach();
    return offset < other.offset + other.span() && other.offset < offset + span();
  }

  /// `count` columns from `first`, of a view with symbolic rows.
  [[nodiscard]] View columns(int64_t first, int64_t count) const {
    return {buffer, dtype, offset + first, rows, count, stride, parts, part_stride, axis, start};
  }

  /// So many rows from there, of a whole buffer with symbolic rows.
  [[nodiscard]] View at(Start first, Extent count) const {
    return {buffer, dtype, offset, count, cols, stride, parts, part_stride, axis, first};
  }

  /// A `height` by `width` matrix from element `first`, of a fixed view.
  [[nodiscard]] View piece(int64_t first, int64_t height, int64_t width) const {
    return {buffer, dtype, offset + first, {height}, width, width, parts, part_stride, axis};
  }

  /// The rank's own among `count` equal parts of a fixed view.
  [[nodiscard]] View share(int count, Axis along = Axis::Data) const {
    if (count == 1) return *this;
    const int64_t width = span() / count;
    return {buffer, dtype, offset, {1}, width, width, count, width, along};
  }
};

}  // namespace trimtab
