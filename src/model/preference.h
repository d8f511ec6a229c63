#pragma once

#include <map>
#include <span>

#include "model/dual.h"
#include "model/objective.h"

namespace trimtab {

/// What the head has made of a row's sequences: the chosen and the rejected one, or KTO's one.
struct Outcome {
  /// Their log-probabilities, or their scores: the variables 0 and 1.
  std::array<Dual, 2> values;
  Dual undiscounted;  ///< The first of those without `ld_alpha`: the variable 2.
  std::array<double, 2> reference{};
  std::array<double, 2> tokens{};  ///< The supervised ones.
  double mark = 0;                 ///< KTO's label, or a margin.
  double hits = 0;                 ///< Of the first sequence.

  [[nodiscard]] Dual log_ratio(std::size_t which) const { return values[which] - reference[which]; }
};

/// What a row's loss may know of the others in its batch. All of it precedes their backward.
struct BatchFacts {
  double mean_tokens = 0;  ///< Supervised ones, of the first sequences.
  double kl = 0;           ///< KTO's estimate.
};

/// By TRL's names.
using Metrics = std::map<std::string, double>;

/// An objective on whole sequences. In the middle of a micro-batch the host takes what the head has
/// given for each token, and gives back that token's weight in the backward.
class Preference : public Objective {
 public:
  View emit_loss(Pass& pass, const View& stream, const LossSums& sums) const final;

  /// A batch's loss is the mean of these.
  [[nodiscard]] virtual Dual loss(const Outcome& row, const BatchFacts& batch) const = 0;
  [[nodiscard]] virtual Metrics metrics(std::span<const Outcome> rows,
                                        const BatchFacts& batch) const = 0;
};

double mean_of(std::span<const Outcome> rows, const auto& number) {
  double sum = 0;
  for (const Outcome& row : rows) sum += Dual(number(row)).value;
  return sum / static_cast<double>(rows.size());
}

std::unique_ptr<Objective> dpo(const ObjectiveSettings& settings);
std::unique_ptr<Objective> kto(const ObjectiveSettings& settings);
std::unique_ptr<Objective> reward(const ObjectiveSettings& settings);

}  // namespace trimtab
