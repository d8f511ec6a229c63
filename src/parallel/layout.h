#pragma once

#include "program/program.h"

namespace trimtab {

/// Where one kind of state lies, and among how many data-parallel ranks it is cut.
struct Home {
  Arena arena = Arena::Device;
  int parts = 1;

  /// Whether layers can use it as it lies.
  [[nodiscard]] bool resident() const { return arena == Arena::Device && parts == 1; }
};

/// ZeRO stages and offloads are presets of this table. By default, all is whole on the device.
struct Layout {
  Home weights;
  Home gradients;
  Home optimizer;  ///< The optimizer's slots, and the fp32 master of weights that are narrower.
};

/// Throws an InputError for a mesh or a stage that cannot be.
Layout layout_of(const Distribution& distribution, bool of_experts = false);

/// Where the inputs of recomputed layers wait for the backward.
Arena activations_of(const Distribution& distribution);

}  // namespace trimtab
