#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/ops/from_blob.h>

#include <algorithm>

#include "kernels/kernel_set.h"

namespace trimtab::aten {

inline at::ScalarType scalar_type(DType dtype) {
  constexpr at::ScalarType kTypes[] = {at::kFloat,  at::kBFloat16, at::kHalf,
                                       at::kDouble, at::kInt,      at::kLong};
  return kTypes[static_cast<std::size_t>(dtype)];
}

/// A tensor over the matrix's own memory.
inline at::Tensor tensor(const Matrix& matrix) {
  return at::from_blob(matrix.data, {matrix.rows, matrix.cols}, {matrix.stride, 1},
                       scalar_type(matrix.dtype));
}

/// An fp32 copy in scratch. Mixing dtypes in one ATen call would make ATen allocate such a copy.
inline at::Tensor widened(const Matrix& matrix, const Scratch& scratch) {
  return tensor(scratch.matrix(matrix.rows, matrix.cols)).copy_(tensor(matrix));
}

struct Within {
  at::Tensor index;    ///< Counted from the slice's start, and clamped into it.
  at::Tensor outside;  ///< Where it had to be clamped.
};

/// Indices, as seen from the slice of `count` entries that starts at `first`.
inline Within within(const Matrix& indices, int64_t first, int64_t count) {
  const at::Tensor shifted = tensor(indices).sub(first);
  const at::Tensor index = shifted.clamp(0, count - 1);
  return {index, index.ne(shifted)};
}

/// Calls `body` for each block of rows, with a function that cuts that block from a matrix.
template <class Body>
void for_row_blocks(int64_t rows, const Body& body) {
  for (int64_t first = 0; first < rows; first += tile::kAtenRows) {
    const int64_t count = std::min(tile::kAtenRows, rows - first);
    body([=](const Matrix& matrix) { return matrix.row_block(first, count); });
  }
}

void add_matmul_kernels(KernelSet& set);
void add_attention_kernels(KernelSet& set);
void add_layer_kernels(KernelSet& set);

}  // namespace trimtab::aten
