#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/ops/from_blob.h>

#include <algorithm>

#include "kernels/gpu.h"
#include "kernels/kernel_set.h"

namespace trimtab::aten {

inline at::ScalarType scalar_type(DType dtype) {
  constexpr at::ScalarType kTypes[] = {at::kFloat,  at::kBFloat16, at::kHalf,
                                       at::kDouble, at::kInt,      at::kLong};
  return kTypes[static_cast<std::size_t>(dtype)];
}

inline at::Device device_of(Device device) {
  if (device == Device::Cpu) return at::kCPU;
  return {at::kCUDA, static_cast<at::DeviceIndex>(current_gpu())};
}

/// A tensor over the matrix's own memory. Told the device, ATen does not ask the driver for it.
inline at::Tensor tensor(const Matrix& matrix) {
  const at::Device device = device_of(matrix.device);
  const int64_t strides[] = {matrix.stride, 1};
  return at::for_blob(matrix.data, {matrix.rows, matrix.cols})
      .strides(at::IntArrayRef(strides))
      .options(at::device(device).dtype(scalar_type(matrix.dtype)))
      .target_device(device)
      .make_tensor();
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

/// Applies a soft cap in place, unless it is 0.
inline at::Tensor cap(const at::Tensor& x, float softcap) {
  return softcap > 0 ? x.div_(softcap).tanh_().mul_(softcap) : x;
}

/// The sum of the rows, which it overwrites. On a GPU, ATen's own takes a large buffer.
inline at::Tensor consume_column_sums(const at::Tensor& terms) {
  for (int64_t rows = terms.size(0); rows > 1; rows -= rows / 2)
    terms.narrow(0, 0, rows / 2).add_(terms.narrow(0, rows - rows / 2, rows / 2));
  return terms.narrow(0, 0, 1);
}

/// Calls `body` for each block of rows, with a function that cuts that block from a matrix. A block
/// of `like` fills `room`.
template <class Body>
void for_row_blocks(const Scratch& room, const Matrix& like, const Body& body) {
  const int64_t most = std::max<int64_t>(1, room.floats / like.cols);
  for (int64_t first = 0; first < like.rows; first += most) {
    const int64_t count = std::min(most, like.rows - first);
    body([=](const Matrix& matrix) { return matrix.row_block(first, count); });
  }
}

void add_byte_state_kernels(KernelSet& set);
void add_dora_kernels(KernelSet& set);
void add_cache_kernels(KernelSet& set);
void add_convolution_kernels(KernelSet& set);
void add_delta_rule_kernels(KernelSet& set);
void add_dequantize_kernel(KernelSet& set);
void add_dropout_kernels(KernelSet& set);
void add_expert_kernels(KernelSet& set);
void add_routing_kernels(KernelSet& set);
void add_matmul_kernels(KernelSet& set);
void add_attention_kernels(KernelSet& set);
void add_layer_kernels(KernelSet& set);
void add_gpu_matmul_kernels(KernelSet& set);
void add_gpu_attention_kernels(KernelSet& set, bool flash);

}  // namespace trimtab::aten
