#pragma once

#include "model/mixers/mlp.h"
#include "model/router.h"
#include "ops/kinds/experts.h"

namespace trimtab {

/// Gated MLPs, of which each token gets the weighted sum of a few. A tensor group and an expert
/// group both cut it by whole experts.
struct ExpertsSpec final : MixerSpec {
  std::string module = "mlp.experts";
  std::string norm;  ///< Of the experts' input, which the router does not see; empty for none.
  RouterSpec router = {"mlp.gate"};
  int64_t count = 0;
  int64_t intermediate = 0;
  ExpertActivationAttrs activation;
  bool bias = false;
  std::optional<MlpSpec> shared;  ///< An expert that every token goes to.

  std::unique_ptr<Mixer> build(ModuleBuilder& modules, const std::string& prefix) const override;
  [[nodiscard]] bool divides_among(int64_t tensor_ranks) const override;
  [[nodiscard]] MixerCost cost(int64_t hidden) const override;
  [[nodiscard]] std::string summary() const override;
};

}  // namespace trimtab
