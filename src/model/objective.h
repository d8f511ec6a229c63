#pragma once

#include <memory>

#include "model/objective_settings.h"
#include "ops/view.h"

namespace trimtab {

struct Pass;

/// Numbers that a step's micro-batches add to.
struct LossSums {
  View loss;
  View hits;
};

/// What a job minimises, on top of the head.
class Objective {
 public:
  virtual ~Objective() = default;

  /// Emits the head and the loss. When training, also emits their backward, and returns the
  /// gradient of the residual stream.
  virtual View emit_loss(Pass& pass, const View& stream, const LossSums& sums) const = 0;
};

/// The mean cross-entropy of the supervised tokens of the whole step.
std::unique_ptr<Objective> token_cross_entropy();

/// Throws an InputError for a loss that it does not know.
std::unique_ptr<Objective> objective_of(const ObjectiveSettings& settings);

}  // namespace trimtab
