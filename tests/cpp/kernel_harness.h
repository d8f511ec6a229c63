#pragma once

// Runs one op on every kernel set, on tensors of the test's own.

#include <ATen/Context.h>
#include <ATen/Parallel.h>
#include <ATen/TensorOperators.h>
#include <ATen/ops/randint.h>
#include <ATen/ops/randn.h>
#include <dlfcn.h>
#include <doctest/doctest.h>

#include <map>

#include "kernels/aten/tensors.h"
#include "kernels/check/reference.h"
#include "ops/kinds/attention.h"

namespace trimtab::cuda::host {
void fuse_kernels(KernelSet& set);
}

namespace trimtab::test {

inline constexpr int kThreads = 3;

/// Of a CUDA build of torch. It has to be loaded before ATen first asks for a GPU.
inline void* const torch_cuda = dlopen("libtorch_cuda.so", RTLD_LAZY);

/// `kernel_tests --rand-seed=N` tries other inputs, and must pass for any.
inline void seed_inputs() {
  at::set_num_threads(kThreads);
  at::manual_seed(doctest::getContextOptions()->rand_seed);
}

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

inline Operand indices(int64_t rows, int64_t below) {
  return integers(at::randint(below, {rows, 1}));
}

inline Operand random_keys(int64_t rows, int64_t count = 1) {
  return integers(at::randint(INT32_MIN, INT32_MAX, {rows, 2 * count}, at::kLong));
}

inline at::Tensor wide(const Operand& operand) { return operand.values.to(at::kDouble); }

/// An fp64 copy that autograd gives a gradient.
inline at::Tensor leaf(const Operand& operand) { return wide(operand).requires_grad_(); }

/// A GPU's set on the CPU, with the stand-ins in emulation/ for what only a GPU has.
inline Bench emulated(Kernels kernels, bool flash = true) {
  Bench bench{aten_gpu_kernels(flash), {Device::Cuda, kernels, kThreads}, Device::Cpu};
  if (kernels == Kernels::Cuda) cuda::host::fuse_kernels(bench.set);
  return bench;
}

inline Bench aten_bench() { return {aten_kernels(), {Device::Cpu, Kernels::Aten, kThreads}}; }

/// Each build of the cpu set, the aten set, and a GPU's two sets: emulated, and on the GPU if
/// there is one.
inline std::vector<Bench> benches() {
  at::set_num_threads(kThreads);
  std::vector<Bench> all;
  for (const KernelSet& set : cpu_kernel_sets())
    all.push_back({set, {Device::Cpu, Kernels::Cpu, kThreads}});
  all.push_back(aten_bench());
  for (const Kernels kernels : {Kernels::Aten, Kernels::Cuda}) all.push_back(emulated(kernels));
  if (!has_gpu()) return all;
  for (const Kernels kernels : {Kernels::Aten, Kernels::Cuda}) {
    const Target target{Device::Cuda, kernels, kThreads};
    all.push_back({kernels_for(target), target});
  }
  return all;
}

inline std::string label_of(const Bench& bench) {
  const char* place = bench.memory == Device::Cuda ? " on the GPU" : ", emulated";
  return std::string(bench.set.name) + (bench.target.device == Device::Cuda ? place : "");
}

/// Only the set that calls oneDNN gets it. ATen's narrow matmuls allocate with it, and cuBLAS's,
/// which they stand in for, do not.
inline void switch_onednn_for(const Bench& bench) {
  at::globalContext().setUserEnabledMkldnn(bench.set.bf16 == Bf16Method::Tiles);
}

inline Trial checked_trial(const Bench& bench, const Example& example) {
  switch_onednn_for(bench);
  Trial trial = run_trial(bench, example);
  CHECK(trial.allocated <= trial.declared);
  CHECK(trial.margins_intact);
  return trial;
}

/// Returns the operands after the op.
template <class Kind>
ResultsOf<Kind> run_op(const Bench& bench, const OperandsOf<Kind, Operand>& operands,
                       const AttrsOf<Kind>& attrs = {}) {
  return from_list<ResultsOf<Kind>>(
      checked_trial(bench, example_of<Kind>(operands, attrs)).results);
}

/// The distance, relative to the size of `expected`.
inline double relative_error(const at::Tensor& actual, const at::Tensor& expected) {
  const at::Tensor exact = expected.to(at::kDouble);
  const double apart = actual.to(at::kDouble).sub(exact).norm().item<double>();
  return apart == 0 ? 0 : apart / exact.norm().item<double>();
}

/// For two ways of working out the same thing in float64, of which the first was then rounded.
inline void check_close(const at::Tensor& rounded, const at::Tensor& expected) {
  CHECK(relative_error(rounded, expected) <= (rounded.element_size() == 2 ? 6e-3 : 3e-6));
}

/// Checks each set against float64. Returns the exact results, rounded to their dtypes.
inline std::vector<at::Tensor> check_sets(const Example& example,
                                          const std::vector<Bench>& sets = benches()) {
  const std::string_view name = example.spec->name;
  INFO(std::string(name));
  std::map<DType, Reference> references;
  const auto reference = [&](DType narrow) -> const Reference& {
    return references.try_emplace(narrow, example, narrow).first->second;
  };
  for (const Bench* last = nullptr; const Bench& bench : sets) {
    // The ways to multiply bf16 differ in nothing else.
    const bool has_bf16 = std::ranges::count(example.operands, DType::BF16, &Operand::dtype) > 1;
    if (!bench.set.has(name) || (!has_bf16 && bench.set.bf16 != Bf16Method::Widen)) continue;
    if (last != nullptr && last->set.of(name).function == bench.set.of(name).function &&
        last->memory == bench.memory)
      continue;
    last = &bench;
    INFO(label_of(bench));
    const std::vector<Distance> distances = reference(Reference::narrow_dtype(bench, example))
                                                .distances(bench, checked_trial(bench, example));
    for (std::size_t i = 0; i < distances.size(); ++i) {
      INFO(std::string(example.spec->operands[i].name));
      CHECK(distances[i].error <= distances[i].bound);
    }
  }
  return reference(DType::F32).results();
}

template <class Kind>
ResultsOf<Kind> check_sets(const OperandsOf<Kind, Operand>& operands,
                           const AttrsOf<Kind>& attrs = {},
                           const std::vector<Bench>& sets = benches()) {
  return from_list<ResultsOf<Kind>>(check_sets(example_of<Kind>(operands, attrs), sets));
}

/// The operands of attention's backward, after its forward has given `results`.
inline OperandsOf<ops::AttentionBackward, Operand> backward_of(
    OperandsOf<ops::Attention, Operand> forward, const ResultsOf<ops::Attention>& results,
    const Operand& dout) {
  forward.out.values = results.out;
  forward.logsumexp.values = results.logsumexp;
  return {.q = forward.q,
          .k = forward.k,
          .v = forward.v,
          .row_ends = forward.row_ends,
          .out = forward.out,
          .logsumexp = forward.logsumexp,
          .dout = dout,
          .dq = forward.q,
          .dk = forward.k,
          .dv = forward.v,
          .head_keys = forward.head_keys};
}

}  // namespace trimtab::test
