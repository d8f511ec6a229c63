#pragma once

// What DoRA adds to a LoRA adapter, as PEFT has it: (gains - 1) z, where z = dropout(x) (W + scale
// B A)'.

#include "model/pass.h"

namespace trimtab {

/// What an adapter's forward keeps for its backward.
struct Adapted {
  View reduced;  ///< dropout(x) A'
  View z = {};   ///< This and the rest are DoRA's.
  View gains = {};
  View inverse_lengths = {};
};

/// `y` is the adapter's outputs with LoRA's term, and without a bias. They are changed in place.
void dora_forward(Pass& pass, const Linear& linear, const Lora& lora, const View& x, const View& y,
                  Adapted& saved);

/// Adds to the magnitude's gradient, and writes `dz`: the gradient of LoRA's term, and without
/// dropout that of x W' too.
void dora_backward(Pass& pass, const Lora& lora, const Adapted& saved, const View& dy,
                   const View& dz);

/// With dropout, x W' keeps the gradient `dy`. This adds to `dx` what comes through z's own
/// product.
void dora_dropped_backward(Pass& pass, const Lora& lora, const Adapted& saved, const View& dy,
                           const View& dx);

}  // namespace trimtab
