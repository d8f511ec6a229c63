#pragma once

#include "model/mixer.h"

namespace trimtab {

/// Linear attention by the gated delta rule. Queries, keys and values pass a short convolution and
/// SiLU, and the first two get a length of 1. Each head's result is normed, and gated by SiLU. A
/// tensor group cuts it by heads.
struct DeltaRuleSpec final : MixerSpec {
  std::string name = "linear_attn";  ///< Of the module around all of that.
  int64_t key_heads = 0;
  int64_t value_heads = 0;
  int64_t key_dim = 0;
  int64_t value_dim = 0;
  int64_t taps = 0;

  std::unique_ptr<Mixer> build(ModuleBuilder& modules, const std::string& prefix) const override;
  [[nodiscard]] bool divides_among(int64_t ranks) const override { return key_heads % ranks == 0; }
  [[nodiscard]] MixerCost cost(int64_t hidden) const override;
  [[nodiscard]] std::string summary() const override;
};

}  // namespace trimtab
