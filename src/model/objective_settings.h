#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

namespace trimtab {

enum class ObjectiveKind : std::uint8_t { Sft, Dpo, Kto, Reward };

/// What a job minimises, by TRL's names. Each kind reads only its own.
struct ObjectiveSettings {
  ObjectiveKind kind = ObjectiveKind::Sft;
  /// The rows of a batch. A step's loss is the mean of those of its batches.
  std::int64_t batch_rows = 1;
  std::int64_t eval_batch_rows = 1;

  double beta = 0.1;
  std::vector<std::string> loss_types = {};
  std::vector<double> loss_weights = {};  ///< Empty for ones.
  double label_smoothing = 0;
  std::optional<double> ld_alpha = {};
  std::string f_divergence_type = "reverse_kl";
  double f_alpha_divergence_coef = 0.5;
  double discopop_tau = 0.05;

  double desirable_weight = 1;
  double undesirable_weight = 1;

  double center_rewards_coefficient = 0;

  /// Whether a row is two sequences that run together.
  [[nodiscard]] bool of_pairs() const {
    return kind == ObjectiveKind::Dpo || kind == ObjectiveKind::Reward;
  }
  [[nodiscard]] bool has_reference() const {
    return kind == ObjectiveKind::Dpo || kind == ObjectiveKind::Kto;
  }
  [[nodiscard]] bool estimates_kl() const {
    return kind == ObjectiveKind::Kto && loss_types == std::vector<std::string>{"kto"};
  }
};

}  // namespace trimtab
