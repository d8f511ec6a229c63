#pragma once

#include "checkpoint/progress.h"
#include "trimtab/settings.h"

namespace trimtab {

/// What the loss is multiplied by, so that small gradients survive in fp16.
class LossScaler {
 public:
  /// Goes on from `state`, and keeps it up to date.
  LossScaler(const LossScaling& settings, LossScalerState& state);

  [[nodiscard]] double scale() const { return state_.scale; }

  /// Both report a step. An overflow at the least scale has another cause, and is an error.
  void overflowed();
  void passed();

 private:
  LossScaling settings_;
  LossScalerState& state_;
};

}  // namespace trimtab
