#include "ops/kinds/adamw.h"

#include "compile/optimizer.h"
#include "program/builder.h"

namespace trimtab {
namespace {

class AdamW final : public Optimizer {
 public:
  explicit AdamW(const AdamSettings& settings) : settings_(settings) {}

  [[nodiscard]] std::vector<Slot> slots() const override {
    if (!settings_.eight_bit) return {{"mean"}, {"variance"}};
    return {{"mean", ByteCode::Signed}, {"variance", ByteCode::Positive}};
  }

  void emit_update(Builder& builder, const UpdateOperands& operands) const override {
    AdamSettings settings = settings_;
    if (!operands.decays && !settings.decay_vectors) settings.weight_decay = 0;
    builder.emit<ops::AdamW>({.weight = operands.master,
                              .gradient = operands.gradient,
                              .mean = operands.slots.front(),
                              .variance = operands.slots.back(),
                              .copy = operands.narrow},
                             settings);
  }

 private:
  AdamSettings settings_;
};

}  // namespace

std::unique_ptr<Optimizer> adamw(const AdamSettings& settings) {
  return std::make_unique<AdamW>(settings);
}

}  // namespace trimtab
