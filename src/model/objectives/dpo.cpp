#include <algorithm>
#include <numbers>

#include "core/text.h"
#include "model/preference.h"
#include "trimtab/error.h"

namespace trimtab {
namespace {

/// What the losses are written in.
struct Pair {
  const ObjectiveSettings& by;
  const Outcome& row;
  const BatchFacts& batch;
  Dual chosen;  ///< These two are log-ratios, through the slope of the f-divergence.
  Dual rejected;

  [[nodiscard]] Dual logit() const { return by.beta * (chosen - rejected); }
  [[nodiscard]] Dual gap_per_token() const {
    return chosen / std::max(row.tokens[0], 1.0) - rejected / std::max(row.tokens[1], 1.0);
  }
  [[nodiscard]] Dual reward(std::size_t which) const { return by.beta * row.log_ratio(which); }
};

Dual robust(const Pair& p) {
  const double flipped = p.by.label_smoothing;
  return (flipped * log_sigmoid(-p.logit()) - (1 - flipped) * log_sigmoid(p.logit())) /
         (1 - 2 * flipped);
}

Dual exo_pair(const Pair& p) {
  const auto term = [](const Dual& logit, double target) {
    return sigmoid(logit) * (log_sigmoid(logit) - std::log(target));
  };
  return term(p.logit(), 1 - p.by.label_smoothing) + term(-p.logit(), p.by.label_smoothing);
}

Dual discopop(const Pair& p) {
  const Dual share = sigmoid(p.logit() / p.by.discopop_tau);
  return share * exp(-p.logit()) - (1 - share) * log_sigmoid(p.logit());
}

Dual udpo(const Pair& p) {
  const double odds = p.by.label_smoothing / (1 - p.by.label_smoothing);
  // log(sigmoid(x) + odds sigmoid(-x)), with nothing that overflows
  Dual likelihood = log_sigmoid(p.logit());
  if (odds > 0) likelihood = likelihood - log_sigmoid(p.logit() - std::log(odds));
  return -likelihood * ((1 + std::sqrt(odds)) / (1 - std::sqrt(odds)));
}

using Loss = Dual (*)(const Pair&);

Loss loss_named(const std::string& name) {
  static const std::map<std::string, Loss> losses{
      {"sigmoid", [](const Pair& p) { return -log_sigmoid(p.logit()); }},
      {"hinge", [](const Pair& p) { return relu(1 - p.logit()); }},
      {"ipo", [](const Pair& p) { return square(p.gap_per_token() - 0.5 / p.by.beta); }},
      {"sigmoid_norm", [](const Pair& p) { return -log_sigmoid(p.by.beta * p.gap_per_token()); }},
      {"robust", robust},
      {"exo_pair", exo_pair},
      {"discopop", discopop},
      {"udpo", udpo},
      {"nca_pair",
       [](const Pair& p) {
         return -log_sigmoid(p.reward(0)) -
                (log_sigmoid(-p.reward(0)) + log_sigmoid(-p.reward(1))) / 2;
       }},
      {"bco_pair",
       [](const Pair& p) { return -log_sigmoid(p.reward(0)) - log_sigmoid(-p.reward(1)); }},
      {"sppo_hard",
       [](const Pair& p) {
         return square((p.reward(0) - 0.5) / p.by.beta) + square((p.reward(1) + 0.5) / p.by.beta);
       }},
      {"apo_zero", [](const Pair& p) { return sigmoid(-p.reward(0)) + sigmoid(p.reward(1)); }},
      {"apo_down",
       [](const Pair& p) { return sigmoid(p.reward(0)) + sigmoid(p.reward(1) - p.reward(0)); }},
      {"sft", [](const Pair& p) { return -p.row.undiscounted / p.batch.mean_tokens; }}};
  const auto found = losses.find(name);
  if (found == losses.end()) throw InputError(cat("DPO has no loss_type ", name));
  return found->second;
}

class Dpo final : public Preference {
 public:
  explicit Dpo(ObjectiveSettings settings) : by_(std::move(settings)) {
    std::ranges::transform(by_.loss_types, std::back_inserter(losses_), loss_named);
    by_.loss_weights.resize(losses_.size(), 1);
  }

  [[nodiscard]] Dual loss(const Outcome& row, const BatchFacts& batch) const override {
    const Pair pair{by_, row, batch, diverged(row.log_ratio(0)), diverged(row.log_ratio(1))};
    Dual sum;
    for (std::size_t i = 0; i < losses_.size(); ++i)
      sum = sum + by_.loss_weights[i] * losses_[i](pair);
    return sum;
  }

  [[nodiscard]] Metrics metrics(std::span<const Outcome> rows,
                                const BatchFacts& batch) const override {
    const auto reward = [&](std::size_t which) {
      return by_.beta * mean_of(rows, [=](const Outcome& row) { return row.log_ratio(which); });
    };
    const auto is_right = [](const Outcome& row) {
      return row.log_ratio(0).value > row.log_ratio(1).value ? 1.0 : 0.0;
    };
    return {{"rewards/chosen", reward(0)},
            {"rewards/rejected", reward(1)},
            {"rewards/margins", reward(0) - reward(1)},
            {"rewards/accuracies", mean_of(rows, is_right)},
            {"logps/chosen", mean_of(rows, [](const Outcome& row) { return row.values[0]; })},
            {"logps/rejected", mean_of(rows, [](const Outcome& row) { return row.values[1]; })},
            {"mean_token_accuracy",
             mean_of(rows, [](const Outcome& row) { return row.hits; }) / batch.mean_tokens}};
  }

 private:
  [[nodiscard]] Dual diverged(const Dual& log_ratio) const {
    const std::string& kind = by_.f_divergence_type;
    if (kind == "forward_kl") return 1 - exp(-log_ratio);
    if (kind == "js_divergence") return std::numbers::ln2 + log_sigmoid(log_ratio);
    const double power = by_.f_alpha_divergence_coef - 1;
    if (kind != "alpha_divergence" || std::abs(power) < 1e-6) return log_ratio;
    constexpr double kLargestExponent = 80;
    const Dual exponent = power * log_ratio;
    return (exp(exponent.value > kLargestExponent ? kLargestExponent : exponent) - 1) / power;
  }

  ObjectiveSettings by_;
  std::vector<Loss> losses_;
};

}  // namespace

std::unique_ptr<Objective> dpo(const ObjectiveSettings& settings) {
  return std::make_unique<Dpo>(settings);
}

}  // namespace trimtab
