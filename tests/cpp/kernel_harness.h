#pragma once

// Runs one op on every kernel set, on tensors of the test's own.

#include <ATen/Parallel.h>
#include <ATen/TensorOperators.h>
#include <ATen/ops/full.h>
#include <ATen/ops/randn.h>
#include <c10/core/CPUAllocator.h>
#include <doctest/doctest.h>

#include <atomic>
#include <cmath>

#include "kernels/aten/tensors.h"

namespace trimtab::test {

/// Counts what ATen allocates for itself.
class CountingAllocator final : public c10::Allocator {
 public:
  static inline std::atomic<int64_t> live = 0;
  static inline std::atomic<int64_t> peak = 0;

  c10::DataPtr allocate(std::size_t bytes) override {
    auto* block =
        new Block{c10::GetDefaultCPUAllocator()->allocate(bytes), static_cast<int64_t>(bytes)};
    peak = std::max<int64_t>(peak, live += block->bytes);
    return {block->data.get(), block, release, at::kCPU};
  }
  void copy_data(void* to, const void* from, std::size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }

 private:
  struct Block {
    c10::DataPtr data;
    int64_t bytes;
  };
  static void release(void* context) {
    live -= static_cast<Block*>(context)->bytes;
    delete static_cast<Block*>(context);
  }
};

/// A matrix of the test's, or by default an operand that is left out.
struct Operand {
  at::Tensor values;
  DType dtype = DType::F32;
  Symbol symbol = Symbol::None;
  bool contiguous = true;
};

inline Operand fixed(int64_t rows, int64_t cols, DType dtype = DType::F32) {
  return {at::randn({rows, cols}).to(aten::scalar_type(dtype)), dtype};
}

/// As a column range of a wider buffer, the way that parts of a fused projection come.
inline Operand tokens(int64_t rows, int64_t cols, DType dtype = DType::F32) {
  return {fixed(rows, cols, dtype).values, dtype, Symbol::Tokens, false};
}

inline Operand integers(const at::Tensor& values, Symbol symbol = Symbol::Tokens) {
  return {values.to(at::kInt), DType::I32, symbol};
}

/// Returns the operands after the op. Outputs, scratch and the margins around them start as NaN, so
/// that reading what was not written shows in the result, and writing outside shows here.
inline std::vector<at::Tensor> run_op(const KernelSet& set, OpKind kind,
                                      const std::vector<Operand>& operands, const Attrs& attrs) {
  static CountingAllocator counter;
  c10::SetCPUAllocator(&counter, /*priority=*/1);
  const Target target{Device::Cpu, set.name == "aten" ? Kernels::Aten : Kernels::Cpu, 3};
  at::set_num_threads(target.threads);
  const StepScalars scalars{
      .loss_scale = 0.5F, .gradient_scale = 0.7F, .learning_rate = 0.1, .step = 3};
  Op op{kind, std::vector<View>(operands.size()), attrs};
  Call call{op, scalars, target.threads};

  std::vector<at::Tensor> results(operands.size());
  std::vector<at::Tensor> margins;
  for (std::size_t i = 0; i < operands.size(); ++i) {
    const auto& [values, dtype, symbol, contiguous] = operands[i];
    if (!values.defined()) continue;
    const int64_t rows = values.size(0);
    const int64_t cols = values.size(1);
    const int64_t stride = contiguous ? cols : cols + 3;
    const at::Tensor storage =
        at::full({rows + 1, stride}, dtype == DType::I32 ? -1 : NAN, values.options());
    results[i] = storage.narrow(0, 0, rows).narrow(1, 0, cols);
    if (spec_of(kind).operands[i].access != Access::Write) results[i].copy_(values);
    if (dtype != DType::I32)
      margins.insert(margins.end(), {storage[rows], storage.narrow(1, cols, stride - cols)});
    op.operands[i] = {
        static_cast<BufferId>(i), dtype, 0, {std::max<int64_t>(rows, 1), symbol}, cols, stride};
    call.matrices[i] = {storage.data_ptr(), dtype, rows, cols, stride};
  }
  check_signature(op);
  const Workspace workspace = workspace_of(op, target);
  for (std::size_t i = 0; i < workspace.scratch.size(); ++i) {
    const int64_t floats = workspace.scratch[i].floats;
    const at::Tensor storage = at::full({floats + 16}, NAN);
    call.scratch.at(i) = {storage.data_ptr<float>(), floats};
    margins.push_back(storage.narrow(0, floats, 16));
  }

  const int64_t before = CountingAllocator::peak = CountingAllocator::live.load();
  set[kind](call);
  CHECK(CountingAllocator::peak - before <= workspace.library_bytes);
  for (const at::Tensor& margin : margins) CHECK(margin.isnan().all().item<bool>());
  return results;
}

/// The distance, relative to the size of `expected`, within what rounding to the dtype explains.
inline void check_close(const at::Tensor& actual, const at::Tensor& expected) {
  const double tolerance = actual.element_size() == 2 ? 6e-3 : 3e-6;
  const at::Tensor wide = expected.to(at::kDouble);
  CHECK((actual.to(at::kDouble) - wide).norm().item<double>() <=
        tolerance * wide.norm().item<double>());
}

/// Checks every build of the cpu set against the aten set, and returns the aten set's results.
inline std::vector<at::Tensor> check_sets_agree(OpKind kind, const std::vector<Operand>& operands,
                                                const Attrs& attrs = {}) {
  INFO(std::string(spec_of(kind).name));
  const std::vector<at::Tensor> expected = run_op(aten_kernels(), kind, operands, attrs);
  for (const KernelSet& set : cpu_kernel_sets()) {
    INFO(std::string(set.name));
    const std::vector<at::Tensor> actual = run_op(set, kind, operands, attrs);
    for (std::size_t i = 0; i < operands.size(); ++i) {
      INFO(std::string(spec_of(kind).operands[i].name));
      if (actual[i].defined()) check_close(actual[i], expected[i]);
    }
  }
  return expected;
}

}  // namespace trimtab::test
