#pragma once

#include <cstddef>

#include "ops/definition.h"

namespace trimtab {

/// An operand with its address and its present size; by default, one that is left out.
struct Matrix {
  void* data = nullptr;
  DType dtype = DType::F32;
  int64_t rows = 0;
  int64_t cols = 0;
  int64_t stride = 0;
  Device device = Device::Cpu;  ///< Cuda is the thread's current GPU.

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
  int64_t step = 1;     ///< Of the update being made, from 1.
  float row_scale = 1;  ///< fp16's scale, over the rows of the whole step.
};

/// What every kernel is given besides its op's own.
struct Context {
  StepScalars scalars = {};
  int threads = 1;
  void* stream = nullptr;  ///< On a GPU, the cudaStream_t to launch on. It is also ATen's current.
  const Op* op = nullptr;  ///< As it was planned. A kernel that is called directly has none.
};

template <class Operands, class Attrs, class Parts>
struct KernelCall : Operands, Context {  // NOLINT(misc-multiple-inheritance): both are plain data
  const Attrs& attrs;
  Parts scratch = {};
};

/// A kernel's argument, with the operands as fields. Kinds that share their operands, attributes
/// and scratch have the same, and so can share a kernel.
template <class Kind>
using CallOf = KernelCall<OperandsOf<Kind, Matrix>, AttrsOf<Kind>, PartsOf<Kind, Scratch>>;

/// Knows where views lie.
class Binder {
 public:
  virtual ~Binder() = default;
  [[nodiscard]] virtual Matrix bind(const View& view) const = 0;
};

/// An op of any kind, ready to run.
struct Call {
  const Op& op;
  const Binder& binder;
  StepScalars scalars;
  int threads;
  void* stream = nullptr;
  Cut cut = {};  ///< The rank's own, if the op has a cut.

  /// Binds the op's views, without allocating.
  template <class Kind>
  [[nodiscard]] CallOf<Kind> as() const {
    return as<Kind>(op.attrs_as<AttrsOf<Kind>>());
  }

  template <class Kind>
  [[nodiscard]] CallOf<Kind> as(const AttrsOf<Kind>& attrs) const {
    op.require_kind(Kind::kName);
    OperandsOf<Kind, Matrix> operands;
    PartsOf<Kind, Scratch> scratch;
    bind(fields_of(operands), fields_of(scratch));
    return {operands, {scalars, threads, stream, &op}, attrs, scratch};
  }

  void bind(std::span<Matrix> operands, std::span<Scratch> scratch) const;
};

}  // namespace trimtab
