#pragma once

// Runs one op on every kernel set, on tensors of the test's own.

#include <ATen/Context.h>
#include <ATen/Parallel.h>
#include <ATen/TensorOperators.h>
#include <ATen/ops/randn.h>
#include <dlfcn.h>
#include <doctest/doctest.h>

#include "kernels/aten/tensors.h"
#include "kernels/check/trial.h"

namespace trimtab::cuda::host {
void fuse_kernels(KernelSet& set);
}

namespace trimtab::test {

inline constexpr int kThreads = 3;

/// Of a CUDA build of torch. It has to be loaded before ATen first asks for a card.
inline void* const torch_cuda = dlopen("libtorch_cuda.so", RTLD_LAZY);

inline Operand fixed(int64_t rows, int64_t cols, DType dtype = DType::F32) {
  return {at::randn({rows, cols}).to(aten::scalar_type(dtype)), dtype};
}

/// As a column range of a wider buffer, the way that parts of a fused projection come. Its rows are
/// aligned for vector loads only if its width is.
inline Operand tokens(int64_t rows, int64_t cols, DType dtype = DType::F32) {
  return {fixed(rows, cols, dtype).values, dtype, Symbol::Tokens, cols % 8 == 0 ? 8 : 3};
}

inline Operand integers(const at::Tensor& values, Symbol symbol = Symbol::Tokens) {
  return {values.to(at::kInt), DType::I32, symbol};
}

inline Operand in_place(Operand addend) {
  addend.in_place = true;
  return addend;
}

inline at::Tensor wide(const Operand& operand) { return operand.values.to(at::kDouble); }

/// An fp64 copy that autograd gives a gradient.
inline at::Tensor leaf(const Operand& operand) { return wide(operand).requires_grad_(); }

/// A GPU's set on the CPU, with the stand-ins in emulation/ for what only a GPU has.
inline Bench emulated(Kernels kernels, bool flash = true) {
  at::globalContext().setUserEnabledMkldnn(false);  // its narrow matmuls allocate; cuBLAS's do not
  Bench bench{aten_gpu_kernels(flash), {Device::Cuda, kernels, kThreads}, Device::Cpu};
  if (kernels == Kernels::Cuda) cuda::host::fuse_kernels(bench.set);
  return bench;
}

/// Each build of the cpu set, and a GPU's two sets: emulated, and on the card if there is one.
inline std::vector<Bench> benches() {
  at::set_num_threads(kThreads);
  std::vector<Bench> all;
  for (const KernelSet& set : cpu_kernel_sets())
    all.push_back({set, {Device::Cpu, Kernels::Cpu, kThreads}});
  for (const Kernels kernels : {Kernels::Aten, Kernels::Cuda}) all.push_back(emulated(kernels));
  if (!has_card()) return all;
  for (const Kernels kernels : {Kernels::Aten, Kernels::Cuda}) {
    const Target target{Device::Cuda, kernels, kThreads};
    all.push_back({kernels_for(target), target});
  }
  return all;
}

inline std::string label_of(const Bench& bench) {
  const char* place = bench.memory == Device::Cuda ? " on the card" : ", emulated";
  return std::string(bench.set.name) + (bench.target.device == Device::Cuda ? place : "");
}

/// Returns the operands after the op.
inline std::vector<at::Tensor> run_op(const Bench& bench, OpKind kind,
                                      const std::vector<Operand>& operands, const Attrs& attrs) {
  const Trial trial = run_trial(bench, kind, operands, attrs);
  CHECK(trial.allocated <= trial.declared);
  CHECK(trial.margins_intact);
  return trial.results;
}

/// The distance, relative to the size of `expected`, within what rounding to the dtype explains.
inline void check_close(const at::Tensor& actual, const at::Tensor& expected, bool narrow = false) {
  CHECK(relative_error(actual, expected) <= (narrow || actual.element_size() == 2 ? 6e-3 : 3e-6));
}

/// Checks each set against the aten set on the CPU, and returns that one's results.
inline std::vector<at::Tensor> check_sets_agree(OpKind kind, const std::vector<Operand>& operands,
                                                const Attrs& attrs = {},
                                                const std::vector<Bench>& sets = benches()) {
  INFO(std::string(spec_of(kind).name));
  const std::vector<at::Tensor> expected = run_op(oracle_bench(), kind, operands, attrs);
  for (const Bench* last = nullptr; const Bench& bench : sets) {
    if (last != nullptr && last->set[kind] == bench.set[kind] && last->memory == bench.memory)
      continue;
    last = &bench;
    INFO(label_of(bench));
    const std::vector<at::Tensor> actual = run_op(bench, kind, operands, attrs);
    for (std::size_t i = 0; i < operands.size(); ++i) {
      INFO(std::string(spec_of(kind).operands[i].name));
      if (actual[i].defined())
        check_close(actual[i], expected[i], is_narrow(bench, kind, operands, i));
    }
  }
  return expected;
}

}  // namespace trimtab::test
