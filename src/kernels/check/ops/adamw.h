#pragma once

#include <cmath>

#include "kernels/check/catalog.h"
#include "ops/kinds/adamw.h"

namespace trimtab::checks {

inline void adamw(Formula& f) {
  const auto& adam = f.attrs<AdamSettings>();
  const double rate = kTrialScalars.learning_rate;
  const auto unbias = [](double beta) { return 1 / (1 - std::pow(beta, kTrialScalars.step)); };
  Exact weight = f.in("weight");
  Exact g = f.in("gradient") * kTrialScalars.gradient_scale;
  if (adam.decoupled) {
    weight = weight * (1 - rate * adam.weight_decay);
  } else {
    g = g + weight * adam.weight_decay;
  }
  const Exact mean = f.in("mean") + (g - f.in("mean")) * (1 - adam.beta1);
  const Exact variance = f.in("variance") * adam.beta2 + g * g * (1 - adam.beta2);
  weight = weight - mean * (rate * unbias(adam.beta1)) /
                        (power(variance * unbias(adam.beta2), 0.5) + adam.epsilon);
  f.write("mean", mean);
  f.write("variance", variance);
  f.write("weight", weight);
  f.write("copy", weight);
}

inline void adamw_cases(Checker& c) {
  const Operand positive{c.flat().values.abs()};
  c.run<ops::AdamW>({.weight = c.flat(),
                     .gradient = c.flat(),
                     .mean = c.flat(),
                     .variance = positive,
                     .copy = c.flat(c.dtype)},
                    {0.8, 0.95, 1e-3, 0.2});
}

inline OpChecks adamw_checks() { return {{{ops::AdamW::kName, adamw}}, adamw_cases}; }

}  // namespace trimtab::checks
