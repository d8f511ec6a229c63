#pragma once

#include <cstdint>

#include "trimtab/settings.h"

namespace trimtab {

/// What the loss is multiplied by, so that small gradients survive in fp16.
class LossScaler {
 public:
  explicit LossScaler(const LossScaling& settings)
      : settings_(settings), scale_(settings.initial), patience_(settings.hysteresis) {}

  [[nodiscard]] double scale() const { return scale_; }

  /// Both report a step. An overflow at the least scale has another cause, and is an error.
  void overflowed();
  void passed();

 private:
  LossScaling settings_;
  double scale_;
  std::int64_t patience_;
  std::int64_t clean_steps_ = 0;
};

}  // namespace trimtab
