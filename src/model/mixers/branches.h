#pragma once

#include "model/architecture.h"

namespace trimtab {

/// The sum of what several sublayers would add to the residual stream, for one norm to follow.
struct BranchesSpec final : MixerSpec {
  LayerSpec branches;

  std::unique_ptr<Mixer> build(ModuleBuilder& modules, const std::string& prefix) const override;
  [[nodiscard]] bool divides_among(int64_t tensor_ranks) const override;
  [[nodiscard]] MixerCost cost(int64_t hidden) const override;
  [[nodiscard]] std::string summary() const override;
};

}  // namespace trimtab
