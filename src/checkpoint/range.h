#pragma once

#include <algorithm>
#include <compare>

#include "core/dtype.h"

namespace trimtab {

/// Some columns of every row of a tensor; by default, all.
struct Strip {
  int64_t first_col = 0;
  int64_t cols = 0;

  explicit operator bool() const { return cols != 0; }
  auto operator<=>(const Strip&) const = default;
  [[nodiscard]] int64_t cols_of(int64_t width) const { return cols == 0 ? width : cols; }
};

/// Consecutive elements of a strip of a logical tensor, in row-major order.
struct Range {
  int64_t first = 0;
  int64_t count = 0;
  Strip strip;

  /// Calls body(row, col, done, count) for its elements in each row of a tensor of that `width`;
  /// `done` of its elements come before them.
  template <class Body>
  void for_rows(int64_t width, const Body& body) const {
    const int64_t cols = strip.cols_of(width);
    for (int64_t done = 0; done < count;) {
      const int64_t col = (first + done) % cols;
      const int64_t taken = std::min(cols - col, count - done);
      body((first + done) / cols, strip.first_col + col, done, taken);
      done += taken;
    }
  }

  /// Calls body(first, done, count) for each stretch of it that is consecutive in the tensor too.
  template <class Body>
  void for_stretches(int64_t width, const Body& body) const {
    if (strip.cols_of(width) == width) {
      body(first, 0, count);
      return;
    }
    for_rows(width, [&](int64_t row, int64_t col, int64_t done, int64_t taken) {
      body(row * width + col, done, taken);
    });
  }
};

}  // namespace trimtab
