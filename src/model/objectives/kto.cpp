#include <algorithm>

#include "model/preference.h"

namespace trimtab {
namespace {

bool is_desirable(const Outcome& row) { return row.mark != 0; }

/// Without an estimate of the KL divergence, this is apo_zero_unpaired.
class Kto final : public Preference {
 public:
  explicit Kto(ObjectiveSettings settings) : by_(std::move(settings)) {}

  [[nodiscard]] Dual loss(const Outcome& row, const BatchFacts& batch) const override {
    const Dual gain = by_.beta * (row.log_ratio(0) - batch.kl);
    return is_desirable(row) ? by_.desirable_weight * sigmoid(-gain)
                             : by_.undesirable_weight * sigmoid(gain);
  }

  /// A batch may have rows of only one label.
  [[nodiscard]] Metrics metrics(std::span<const Outcome> rows,
                                const BatchFacts& batch) const override {
    Metrics found{{"kl", batch.kl}};
    for (const bool label : {true, false}) {
      std::vector<Outcome> own;
      std::ranges::copy_if(rows, std::back_inserter(own),
                           [=](const Outcome& row) { return is_desirable(row) == label; });
      if (own.empty()) continue;
      found[label ? "rewards/chosen" : "rewards/rejected"] =
          by_.beta * mean_of(own, [](const Outcome& row) { return row.log_ratio(0); });
      found[label ? "logps/chosen" : "logps/rejected"] =
          mean_of(own, [](const Outcome& row) { return row.values[0]; });
    }
    if (found.contains("rewards/chosen") && found.contains("rewards/rejected"))
      found["rewards/margins"] = found["rewards/chosen"] - found["rewards/rejected"];
    return found;
  }

 private:
  ObjectiveSettings by_;
};

}  // namespace

std::unique_ptr<Objective> kto(const ObjectiveSettings& settings) {
  return std::make_unique<Kto>(settings);
}

}  // namespace trimtab
