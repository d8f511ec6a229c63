#pragma once

// Whether a run's weights are still sound. A step's loss judges the weights before its update.

#include <cmath>
#include <string>

#include "checkpoint/progress.h"
#include "trimtab/error.h"

namespace trimtab {

/// Training has made the loss or the gradient infinite. The message ends in advice to lower the
/// rate.
class Diverged : public Error {
 public:
  explicit Diverged(const std::string& problem) : Error(problem + "try a lower learning_rate") {}
};

/// A run that diverges often has huge but finite losses first, or that of equal logits for all
/// words once its norms overflow. A sound step that is taken for a bad one only keeps a checkpoint
/// for longer.
[[nodiscard]] inline bool is_usual(double loss, std::int64_t vocabulary, const Progress& progress) {
  if (std::abs(loss - std::log(static_cast<double>(vocabulary))) < 1e-4) return false;
  return progress.usual_loss == 0 || loss <= 1.25 * progress.usual_loss + 0.25;
}

/// Takes note of a step whose loss `is_usual`, on the weights after `step`.
inline void went_well(double loss, std::int64_t step, Progress& progress) {
  progress.sound_step = step;
  progress.usual_loss += (progress.usual_loss == 0 ? 1 : 0.1) * (loss - progress.usual_loss);
}

}  // namespace trimtab
