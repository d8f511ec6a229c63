#pragma once

#include "kernels/check/exact.h"
#include "kernels/check/trial.h"

namespace trimtab {

/// An op's exact results, and the judge of a set's.
class Reference {
 public:
  /// `narrow` is what `narrow_dtype` gives for the sets to be judged. Attention's backward must be
  /// given the results of its forward.
  explicit Reference(const Example& example, DType narrow = DType::F32);

  /// A set whose products take narrow operands also rounds to these on the way: the gradient of the
  /// logits, attention's weights, and on a GPU a matmul's bias. Otherwise this is fp32.
  static DType narrow_dtype(const Bench& bench, const Example& example);

  /// The operands after the op, each rounded once to its dtype.
  [[nodiscard]] std::vector<at::Tensor> results() const;

  /// One for each operand. Those that the op only reads must not change at all.
  [[nodiscard]] std::vector<Distance> distances(const Bench& bench, const Trial& trial) const;

 private:
  std::vector<Operand> operands_;
  std::vector<Exact> written_;
};

}  // namespace trimtab
