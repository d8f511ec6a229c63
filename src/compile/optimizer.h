#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "ops/kinds/byte_state.h"

namespace trimtab {

class Builder;

/// State that an optimizer keeps for each trained element. It starts as zeros.
struct Slot {
  std::string name;  ///< In buffers' names and in checkpoints, so it cannot change.
  /// How that of matrices is stored, if not in fp32. Updates and checkpoints see fp32 either way.
  std::optional<ByteCode> code = {};
};

/// Flat views of the same elements, all in one memory.
struct UpdateOperands {
  View master;  ///< The weights in fp32.
  View gradient;
  std::vector<View> slots;
  View narrow;          ///< If given, it is to be written with the new weights.
  bool decays = false;  ///< Otherwise they are norm weights and biases.
};

/// An update that goes element by element. Sharding, offloading and saving its slots are not its
/// concern.
class Optimizer {
 public:
  virtual ~Optimizer() = default;

  [[nodiscard]] virtual std::vector<Slot> slots() const = 0;
  /// Emits what updates the weights and the slots in place.
  virtual void emit_update(Builder& builder, const UpdateOperands& operands) const = 0;
};

std::unique_ptr<Optimizer> adamw(const AdamSettings& settings);

}  // namespace trimtab
