#pragma once

#include <memory>

#include "ops/view.h"

namespace trimtab {

struct Pass;

/// What a step's rows hold, on all ranks together.
struct StepCounts {
  int64_t tokens = 0;
  int64_t supervised = 0;
};

/// What a job minimises: a sum of terms that the head gives, over a denominator.
class Objective {
 public:
  virtual ~Objective() = default;

  /// Emits what adds a micro-batch's terms to `loss_sum`. When training, also emits the backward,
  /// and returns the gradient of the residual stream.
  virtual View emit_loss(Pass& pass, const View& stream, const View& loss_sum) const = 0;

  /// A step's loss is its sum over this, and so each term weighs its inverse in the backward. It is
  /// of the whole step, so that neither packing nor the mesh changes a term's weight.
  [[nodiscard]] virtual double denominator(const StepCounts& counts) const = 0;
};

/// The mean cross-entropy of the supervised tokens.
std::unique_ptr<Objective> token_cross_entropy();

}  // namespace trimtab
