#pragma once

#include "checkpoint/parts.h"
#include "kernels/kernel_set.h"

namespace trimtab {

/// Moves runs between the operand of a load or store and its staging buffer, converting them.
class Stager {
 public:
  Stager(const Matrix& operand, const Scratch& staging, const KernelSet& kernels)
      : operand_(operand), staging_(staging), kernels_(kernels) {}

  /// Takes the runs in order, and sets the padding between them to zero.
  void put(const Slab& slab, const Matrix& values);
  void zero_the_rest();

  [[nodiscard]] Matrix take(const Slab& slab) const;

 private:
  void zero_up_to(int64_t end);

  Matrix operand_;
  Scratch staging_;
  const KernelSet& kernels_;
  int64_t filled_ = 0;
};

}  // namespace trimtab
