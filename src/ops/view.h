#pragma once

#include <cstdint>

#include "core/dtype.h"

namespace trimtab {

/// A count that is known only when a micro-batch runs.
enum class Symbol : std::uint8_t { None, Tokens, Supervised, Rows };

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
struct View {
  BufferId buffer = kNoBuffer;
  DType dtype = DType::F32;
  int64_t offset = 0;
  Extent rows;
  int64_t cols = 0;
  int64_t stride = 0;

  explicit operator bool() const { return buffer != kNoBuffer; }
  bool operator==(const View&) const = default;

  [[nodiscard]] int64_t span() const { return rows.fixed() ? rows.capacity * cols : cols; }

  [[nodiscard]] bool overlaps(const View& other) const {
    return buffer == other.buffer && offset < other.offset + other.span() &&
           other.offset < offset + span();
  }

  /// `count` columns from `first`, of a view with symbolic rows.
  [[nodiscard]] View columns(int64_t first, int64_t count) const {
    return {buffer, dtype, offset + first, rows, count, stride};
  }

  /// A `height` by `width` matrix from element `first`, of a fixed view.
  [[nodiscard]] View piece(int64_t first, int64_t height, int64_t width) const {
    return {buffer, dtype, offset + first, {height}, width, width};
  }
};

}  // namespace trimtab
