#pragma once

// GELU is x times a gate: the normal distribution (1 + erf(kErfScale x)) / 2, or its approximation
// by tanh, which equals sigmoid(kLinear x + kCubic x^3).

namespace trimtab::gelu {

inline constexpr float kErfScale = 0.70710678F;     ///< 1 / sqrt(2)
inline constexpr float kPeakDensity = 0.39894228F;  ///< 1 / sqrt(2 pi)
inline constexpr float kLinear = 1.59576912F;       ///< 2 sqrt(2 / pi)
inline constexpr float kCubic = 0.044715F * kLinear;

}  // namespace trimtab::gelu
