#pragma once

#include <cstdint>
#include <map>
#include <string>

namespace trimtab {

struct Mean {
  double sum = 0;
  double weight = 0;

  [[nodiscard]] double value() const { return sum / (weight == 0 ? 1 : weight); }
  void operator+=(const Mean& other) { *this = {sum + other.sum, weight + other.weight}; }
};

/// By their names in metrics.jsonl.
using Means = std::map<std::string, Mean>;
inline constexpr const char* kLoss = "loss";

inline void operator+=(Means& means, const Means& more) {
  for (const auto& [name, mean] : more) means[name] += mean;
}

struct LossScalerState {
  double scale = 0;  ///< 0 before the first step in fp16.
  std::int64_t patience = 0;
  std::int64_t clean_steps = 0;
};

/// All of a run's state but its tensors. The order of the rows and the dropout masks follow from
/// the seed and the step, and the learning rate from the updates.
struct Progress {
  std::int64_t step = 0;
  std::int64_t updates = 0;  ///< The steps that fp16 did not skip.
  LossScalerState scaler;
  std::int64_t unlogged_steps = 0;
  double unlogged_loss = 0;         ///< Their sum.
  bool evaluation_pending = false;  ///< The run stopped before an evaluation that was due.
  std::int64_t best_step = 0;       ///< That of the lowest evaluation loss; 0 for none.
  double best_loss = 0;
  std::int64_t sound_step = 0;  ///< The last from whose weights a later step went well.
  double usual_loss = 0;        ///< A moving average over such steps; 0 before the first.
  Means unlogged_metrics = {};  ///< Those of the objective.
};

}  // namespace trimtab
