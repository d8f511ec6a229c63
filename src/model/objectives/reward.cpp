#include <algorithm>

#include "model/preference.h"

namespace trimtab {
namespace {

Dual gap_of(const Outcome& row) { return row.values[0] - row.values[1]; }
Dual sum_of(const Outcome& row) { return row.values[0] + row.values[1]; }

/// Bradley and Terry's model of a preference, on the sequences' scores.
class Reward final : public Preference {
 public:
  explicit Reward(double centring) : centring_(centring) {}

  [[nodiscard]] Dual loss(const Outcome& row, const BatchFacts& /*batch*/) const override {
    return centring_ * square(sum_of(row)) - log_sigmoid(gap_of(row) - row.mark);
  }

  [[nodiscard]] Metrics metrics(std::span<const Outcome> rows,
                                const BatchFacts& /*batch*/) const override {
    std::vector<double> scores;
    for (const Outcome& row : rows)
      scores.insert(scores.end(), {row.values[0].value, row.values[1].value});
    const auto is_right = [](const Outcome& row) { return gap_of(row).value > 0 ? 1.0 : 0.0; };
    return {{"accuracy", mean_of(rows, is_right)},
            {"margin", mean_of(rows, gap_of)},
            {"min_reward", std::ranges::min(scores)},
            {"mean_reward", mean_of(rows, sum_of) / 2},
            {"max_reward", std::ranges::max(scores)}};
  }

 private:
  double centring_;
};

}  // namespace

std::unique_ptr<Objective> reward(const ObjectiveSettings& settings) {
  return std::make_unique<Reward>(settings.center_rewards_coefficient);
}

}  // namespace trimtab
