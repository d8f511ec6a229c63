#pragma once

#include "model/mixer.h"
#include "ops/kinds/activation.h"

namespace trimtab {

/// down(activation(gate(x)) up(x)), or with no gate down(activation(up(x))). A tensor group cuts it
/// by its intermediate channels.
struct MlpSpec final : MixerSpec {
  struct Names {
    std::string gate;  ///< Empty for none. If it is the name of `up`, that module has both in turn.
    std::string up;
    std::string down;
    std::string weigher = {};  ///< If any, it has one output, whose sigmoid multiplies the result.
  };

  Names names;
  int64_t intermediate = 0;
  Activation activation = Activation::Silu;
  bool bias = false;

  std::unique_ptr<Mixer> build(ModuleBuilder& modules, const std::string& prefix) const override;
  [[nodiscard]] bool divides_among(int64_t tensor_ranks) const override;
  [[nodiscard]] MixerCost cost(int64_t hidden) const override;
  [[nodiscard]] std::string summary() const override;
};

}  // namespace trimtab
