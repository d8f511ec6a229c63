#pragma once

#include "kernels/aten/tensors.h"
#include "kernels/gelu.h"
#include "ops/kinds/activation.h"

namespace trimtab::aten {

/// The sigmoid, or the factor that another function puts on x. It takes the place of `copy`.
inline at::Tensor gate_of(Activation function, const at::Tensor& copy, const at::Tensor& x) {
  if (function == Activation::Identity) return copy.fill_(1);
  if (function == Activation::Gelu) return copy.mul_(gelu::kErfScale).erf_().add_(1).mul_(0.5);
  if (function == Activation::GeluByTanh)
    copy.square_().mul_(gelu::kCubic).add_(gelu::kLinear).mul_(x);
  return copy.sigmoid_();
}

/// The same for the gate's derivative.
inline at::Tensor slope_of(Activation function, const at::Tensor& copy, const at::Tensor& gate) {
  if (function == Activation::Identity) return copy.zero_();
  if (function == Activation::Gelu)
    return copy.square_().mul_(-0.5).exp_().mul_(gelu::kPeakDensity);
  if (function == Activation::GeluByTanh) {
    copy.square_().mul_(3 * gelu::kCubic).add_(gelu::kLinear).mul_(gate);
  } else {
    copy.copy_(gate);
  }
  return copy.addcmul_(copy, gate, -1);
}

}  // namespace trimtab::aten
