#pragma once

// The load and store ops: between a rank's part of a group and the logical tensors in files.

#include "checkpoint/weight_source.h"

namespace trimtab {

/// Fills the op's operand, its padding with zeros.
void load_part(const Call& call, const Model& model, int rank, const WeightSource& weights,
               const KernelSet& kernels, std::uint64_t seed);

/// Writes the op's operand, unless a lower rank holds the same part.
void store_part(const Call& call, const Model& model, int rank, const SafetensorsWriter& writer,
                const KernelSet& kernels);

}  // namespace trimtab
