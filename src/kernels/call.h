#pragma once

#include <array>
#include <cstddef>
#include <variant>

#include "ops/table.h"
#include "ops/workspace.h"

namespace trimtab {

/// An operand with its address and its present size; by default, one that is left out.
struct Matrix {
  void* data = nullptr;
  DType dtype = DType::F32;
  int64_t rows = 0;
  int64_t cols = 0;
  int64_t stride = 0;
  Device device = Device::Cpu;  ///< Cuda is the thread's current card.

  explicit operator bool() const { return data != nullptr; }

  template <class T>
  [[nodiscard]] T* row(int64_t i) const {
    return static_cast<T*>(data) + i * stride;
  }

  [[nodiscard]] Matrix block(int64_t first_row, int64_t height, int64_t first_col,
                             int64_t width) const {
    if (data == nullptr) return {};
    void* start = static_cast<std::byte*>(data) + (first_row * stride + first_col) * size_of(dtype);
    return {start, dtype, height, width, stride, device};
  }

  [[nodiscard]] Matrix row_block(int64_t first, int64_t count) const {
    return block(first, count, 0, cols);
  }
};

[[noreturn]] void reject_scratch(int64_t needed, int64_t planned);

/// One part of an op's planned scratch.
struct Scratch {
  float* data = nullptr;
  int64_t floats = 0;
  Device device = Device::Cpu;

  /// A contiguous matrix at the start. Throws if the op declared too little.
  [[nodiscard]] Matrix matrix(int64_t rows, int64_t cols, DType dtype = DType::F32) const {
    const int64_t needed = ceil_div(rows * cols * size_of(dtype), 4);
    if (needed > floats) reject_scratch(needed, floats);
    return {data, dtype, rows, cols, cols, device};
  }

  /// One of `parts` equal shares.
  [[nodiscard]] Scratch share(int64_t index, int64_t parts) const {
    return {data + index * (floats / parts), floats / parts, device};
  }
};

/// The numbers that change from step to step.
struct StepScalars {
  float loss_scale = 1;      ///< fp16's scale, over the supervised tokens of the whole step.
  float gradient_scale = 1;  ///< Clips the gradients, and takes fp16's scale out.
  double learning_rate = 0;
  int64_t step = 1;  ///< Of the update being made, from 1.
};

/// An op, ready to run.
struct Call {
  const Op& op;
  const StepScalars& scalars;
  int threads;
  std::array<Matrix, kMostOperands> matrices{};
  std::array<Scratch, kMostScratch> scratch{};
  void* stream = nullptr;  ///< On a GPU, the cudaStream_t to launch on. It is also ATen's current.

  template <class T>
  [[nodiscard]] const T& attrs() const {
    return std::get<T>(op.attrs);
  }

  /// The last operand of either attention op, which is left out without dropout.
  [[nodiscard]] const Matrix& head_keys() const { return matrices[op.operands.size() - 1]; }

  /// The same attributes and scratch, for a part of an op's work.
  [[nodiscard]] Call with(const std::array<Matrix, kMostOperands>& others) const {
    Call call = *this;
    call.matrices = others;
    return call;
  }

  /// The first `N` operands, for structured bindings.
  template <std::size_t N>
  [[nodiscard]] std::array<Matrix, N> operands() const {
    std::array<Matrix, N> first;
    for (std::size_t i = 0; i < N; ++i) first[i] = matrices[i];
    return first;
  }
};

}  // namespace trimtab
