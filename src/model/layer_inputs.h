#pragma once

// Per-layer embeddings. Each layer's is the sum of a row of a second table, and of a normed
// projection of the token's embedding. All are made at the start, side by side, and each layer has
// a sublayer that gates its own.

#include "model/pass.h"
#include "ops/kinds/activation.h"

namespace trimtab {

LayerInputs build_layer_inputs(ModuleBuilder& modules, const Architecture& architecture);

/// Fills `pass.layer_inputs`, if the model has any. What it returns emits their backward, and adds
/// to the embedding's gradient.
std::function<View(const View&)> layer_inputs_forward(Pass& pass, const View& embedded);

/// per_layer_projection(activation(per_layer_input_gate(x)) times the layer's own embedding). A
/// tensor group cuts it by that embedding's channels.
struct LayerInputSpec final : MixerSpec {
  int64_t layer = 0;
  int64_t width = 0;
  Activation activation = Activation::GeluByTanh;

  std::unique_ptr<Mixer> build(ModuleBuilder& modules, const std::string& prefix) const override;
  [[nodiscard]] bool divides_among(int64_t ranks) const override { return width % ranks == 0; }
  [[nodiscard]] MixerCost cost(int64_t hidden) const override {
    return {.weights = 2 * width * hidden, .per_token = 2 * width * hidden};
  }
  [[nodiscard]] std::string summary() const override;
};

}  // namespace trimtab
