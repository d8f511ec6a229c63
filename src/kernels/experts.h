#pragma once

// What the kernel sets share of the experts' ops.

#include "kernels/call.h"
#include "ops/kinds/experts.h"

namespace trimtab {

/// With a row for each slot.
inline Matrix routed(Matrix matrix, int64_t slots) {
  matrix.rows *= slots;
  matrix.stride = matrix.cols /= slots;
  return matrix;
}

/// An operand of a grouped product, whose routed row j is row tokens[j] if there are any.
struct RoutedRows {
  Matrix values;
  Matrix tokens;

  static RoutedRows of(const Matrix& values, const Matrix& tokens, int64_t slots) {
    return tokens ? RoutedRows{values, routed(tokens, slots)}
                  : RoutedRows{routed(values, slots), {}};
  }
};

/// Matrix `index` of a contiguous stack.
inline Matrix in_stack(Matrix stack, int64_t index, int64_t rows, int64_t cols) {
  stack.stride = cols;
  return stack.block(index * rows, rows, 0, cols);
}

}  // namespace trimtab
