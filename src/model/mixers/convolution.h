#pragma once

#include "model/mixer.h"
#include "model/parameter.h"

namespace trimtab {

/// A short causal convolution of each channel, as a part of a mixer.
struct Convolution {
  Fused filters;
  Fused bias = {};

  View forward(Pass& pass, const View& x) const;
  /// Adds to the gradients of what trains, and writes that of x.
  void backward(Pass& pass, const View& x, const View& dy, const View& dx) const;
};

/// out_proj(C convolution(B x)), where in_proj gives B, C and x. A tensor group cuts it by
/// channels.
struct GatedConvolutionSpec final : MixerSpec {
  std::string name = "conv";  ///< Of the module around those three.
  int64_t channels = 0;
  int64_t taps = 0;
  bool bias = false;

  std::unique_ptr<Mixer> build(ModuleBuilder& modules, const std::string& prefix) const override;
  [[nodiscard]] bool divides_among(int64_t ranks) const override { return channels % ranks == 0; }
  [[nodiscard]] MixerCost cost(int64_t hidden) const override {
    return {.weights = 4 * channels * hidden, .per_token = 4 * channels * hidden};
  }
  [[nodiscard]] std::string summary() const override { return "a convolution"; }
};

}  // namespace trimtab
