#pragma once

#include "kernels/cuda/device.h"
#include "kernels/gelu.h"
#include "ops/kinds/activation.h"

namespace trimtab::cuda::TRIMTAB_PLATFORM {

struct Activated {
  float value;
  float slope;
};

__device__ inline Activated activated(float x, Activation function) {
  if (function == Activation::Identity) return {x, 1};
  if (function == Activation::Gelu) {
    const float gate = 0.5F * (1 + erff(x * gelu::kErfScale));
    return {x * gate, gate + x * gelu::kPeakDensity * expf(-0.5F * x * x)};
  }
  const bool by_tanh = function == Activation::GeluByTanh;
  const float gate = 1 / (1 + expf(by_tanh ? -x * (gelu::kLinear + gelu::kCubic * x * x) : -x));
  const float slope = gate * (1 - gate) * (by_tanh ? gelu::kLinear + 3 * gelu::kCubic * x * x : 1);
  if (function == Activation::Sigmoid) return {gate, slope};
  return {x * gate, gate + x * slope};
}

}  // namespace trimtab::cuda::TRIMTAB_PLATFORM
