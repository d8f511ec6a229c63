#include "kernels/check/check.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/ops/randint.h>
#include <ATen/ops/randn.h>
#include <ATen/ops/tensor.h>

#include "core/text.h"
#include "kernels/aten/tensors.h"
#include "kernels/check/catalog.h"
#include "kernels/check/reference.h"
#include "kernels/gpu.h"
#include "trimtab/error.h"

namespace trimtab {
namespace {

constexpr CaseSizes kAligned{40, 128, 64, 264};
constexpr CaseSizes kRagged{21, 30, 10, 101};
/// More than one block of rows, and one chunk of logits.
constexpr CaseSizes kLargeOnCpu{530, 2048, 128, 2056};
constexpr CaseSizes kLargeOnGpu{1100, 4096, 128, 4104};

}  // namespace

PackedRows PackedRows::of(const std::vector<int64_t>& lengths) {
  std::vector<int> positions;
  std::vector<int> ends;
  for (const int64_t length : lengths) {
    for (int position = 0; position < length; ++position) positions.push_back(position);
    ends.push_back(static_cast<int>(positions.size()));
  }
  return {{at::tensor(positions).unsqueeze(1), DType::I32, Symbol::Tokens},
          {at::tensor(ends).unsqueeze(1), DType::I32, Symbol::Rows}};
}

Checker::Checker(const Bench& bench, DType activations)
    : dtype(activations), random(at::detail::createCPUGenerator(/*seed_val=*/1)), bench_(bench) {}

Operand Checker::fixed(int64_t rows, int64_t cols, DType type) {
  return {at::randn({rows, cols}, random).to(aten::scalar_type(type)), type};
}

Operand Checker::tokens(int64_t cols, DType type) {
  return {fixed(sizes.tokens, cols, type).values, type, Symbol::Tokens, /*margin=*/8};
}

Operand Checker::indices(int64_t below, int64_t cols) {
  return {at::randint(below, {sizes.tokens, cols}, random, at::kInt), DType::I32, Symbol::Tokens};
}

std::vector<at::Tensor> Checker::run(const Example& example) {
  const std::string_view name = example.spec->name;
  const Reference reference(example, Reference::narrow_dtype(bench_, example));
  KernelCheck& worst = worst_.try_emplace(name, KernelCheck{name}).first->second;
  try {
    const Trial trial = run_trial(bench_, example);
    if (!trial.margins_intact) worst.problem = "it writes outside its operands";
    if (trial.allocated > trial.declared)
      worst.problem =
          cat("it allocates ", trial.allocated, " bytes, but declares ", trial.declared);
    for (const Distance& found : reference.distances(bench_, trial)) {
      if (found.share() <= Distance{worst.error, worst.tolerance}.share()) continue;
      worst.error = found.error;
      worst.tolerance = found.bound;
    }
  } catch (const std::exception& error) {
    const std::string_view message = error.what();  // ATen's go on with a stack trace
    worst.problem = cat("it fails: ", message.substr(0, message.find('\n')));
    if (bench_.target.device == Device::Cuda && !gpu_works()) {
      throw Error(cat(name, " has faulted the GPU, as ", worst.problem, "; try --kernels aten"));
    }
  }
  return reference.results();
}

const KernelCheck& Checker::worst(std::string_view op) const {
  if (!worst_.contains(op)) throw InvalidProgram(cat(op, " has no case"));
  return worst_.at(op);
}

std::vector<KernelCheck> check_kernels(const Bench& bench, DType dtype, bool thorough) {
  std::vector<CaseSizes> all_sizes{kAligned, kRagged};
  if (thorough) all_sizes.push_back(bench.target.device == Device::Cpu ? kLargeOnCpu : kLargeOnGpu);
  Checker checker(bench, dtype);
  std::vector<KernelCheck> checks;
  for (const OpChecks& entry : catalog()) {
    if (!bench.set.has(entry.formulas.front().op)) continue;
    for (const CaseSizes& sizes : all_sizes) {
      checker.sizes = sizes;
      entry.cases(checker);
    }
    for (const OpFormula& formula : entry.formulas) checks.push_back(checker.worst(formula.op));
  }
  return checks;
}

std::vector<KernelCheck> check_kernels(const KernelSet& set, const Target& target, DType dtype,
                                       bool thorough) {
  return check_kernels({set, target}, dtype, thorough);
}

std::vector<std::string_view> replace_failed_kernels(KernelSet& set,
                                                     const std::vector<KernelCheck>& checks) {
  std::vector<std::string_view> replaced;
  for (const KernelCheck& check : checks) {
    if (!check.passed() && set.unfuse(check.name)) replaced.push_back(check.name);
  }
  return replaced;
}

}  // namespace trimtab
