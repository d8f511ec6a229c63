#pragma once

// Most activations are x times a gate. These are the gates, with their derivatives.

#include "kernels/cpu/isa/vector.h"
#include "kernels/gelu.h"
#include "ops/kinds/activation.h"

namespace trimtab::cpu::TRIMTAB_ISA {

struct SigmoidGate {
  static C10_ALWAYS_INLINE Vec value(const Vec& x) { return sigmoid(x); }
  static C10_ALWAYS_INLINE Vec slope(const Vec& /*x*/, const Vec& gate) {
    return gate * (Vec(1) - gate);
  }
};

struct OpenGate {
  static C10_ALWAYS_INLINE Vec value(const Vec& /*x*/) { return {1}; }
  static C10_ALWAYS_INLINE Vec slope(const Vec& /*x*/, const Vec& /*gate*/) { return {0}; }
};

struct TanhGate {
  static C10_ALWAYS_INLINE Vec value(const Vec& x) {
    return sigmoid(x * (Vec(gelu::kLinear) + Vec(gelu::kCubic) * x * x));
  }
  static C10_ALWAYS_INLINE Vec slope(const Vec& x, const Vec& gate) {
    return gate * (Vec(1) - gate) * (Vec(gelu::kLinear) + Vec(3 * gelu::kCubic) * x * x);
  }
};

struct ErfGate {
  /// Beyond 6, erf is 1 in fp32, and would get there through denormals.
  static C10_ALWAYS_INLINE Vec value(const Vec& x) {
    return Vec(0.5F) * (Vec(1) + at::vec::clamp(x * Vec(gelu::kErfScale), Vec(-6), Vec(6)).erf());
  }
  static C10_ALWAYS_INLINE Vec slope(const Vec& x, const Vec& /*gate*/) {
    return Vec(gelu::kPeakDensity) * exp_flushed(Vec(-0.5F) * x * x);
  }
};

template <class Body>
void with_gate(Activation function, const Body& body) {
  if (function == Activation::GeluByTanh) {
    body(TanhGate{});
  } else if (function == Activation::Gelu) {
    body(ErfGate{});
  } else if (function == Activation::Identity) {
    body(OpenGate{});
  } else {
    body(SigmoidGate{});
  }
}

}  // namespace trimtab::cpu::TRIMTAB_ISA
