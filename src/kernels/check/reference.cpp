#include "kernels/check/reference.h"

#include "kernels/aten/tensors.h"
#include "kernels/check/catalog.h"
#include "ops/kinds/matmul.h"

namespace trimtab {
namespace {

using at::Tensor;

/// Tensor cores truncate their sums, and a GPU's fp32 attention multiplies in three parts of TF32.
constexpr double kGpuSlack = 4;

}  // namespace

Reference::Reference(const Example& example, DType narrow) : operands_(example.operands) {
  Formula formula(example, narrow);
  formula_of(example.spec->name).work_out(formula);
  written_ = std::move(formula).written();
  const auto& specs = example.spec->operands;
  for (std::size_t i = 0; i < specs.size(); ++i) {
    if (!operands_[i].in_place) continue;
    const auto out = std::ranges::find(specs, Access::Write, &FieldSpec::access);
    written_[i] = written_[static_cast<std::size_t>(out - specs.begin())];
  }
}

DType Reference::narrow_dtype(const Bench& bench, const Example& example) {
  const auto narrow = formula_of(example.spec->name).narrow;
  if (narrow == nullptr) return DType::F32;
  const DType dtype = narrow(example);
  const bool in_pairs = bench.set.bf16 != Bf16Method::Widen && dtype == DType::BF16 &&
                        example.spec->name != ops::Matmul::kName;
  return bench.target.device == Device::Cuda || in_pairs ? dtype : DType::F32;
}

std::vector<at::Tensor> Reference::results() const {
  std::vector<at::Tensor> all;
  for (std::size_t i = 0; i < operands_.size(); ++i) {
    const Tensor& exact = written_[i].value;
    all.push_back(exact.defined() ? exact.to(aten::scalar_type(operands_[i].dtype))
                                  : operands_[i].values);
  }
  return all;
}

std::vector<Distance> Reference::distances(const Bench& bench, const Trial& trial) const {
  std::vector<Distance> all(operands_.size());
  for (std::size_t i = 0; i < operands_.size(); ++i) {
    const Tensor& actual = trial.results[i];
    if (written_[i].value.defined()) {
      all[i] = distance(actual, written_[i], bench.memory == Device::Cuda ? kGpuSlack : 1);
    } else if (actual.defined() && !actual.equal(operands_[i].values)) {
      all[i] = distance(actual, Exact::given(operands_[i].values));
    }
  }
  return all;
}

}  // namespace trimtab
