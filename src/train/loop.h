#pragma once

#include <functional>

#include "data/sampler.h"
#include "train/session.h"

namespace trimtab {

struct StepReport : StepResult {
  int64_t step = 0;  ///< From 1.
  int64_t total_steps = 0;
  double epoch = 0;
  double learning_rate = 0;
  double tokens_per_second = 0;
};

/// What the loop tells its caller on every rank, always between steps. An exception from one ends
/// the run.
struct Events {
  std::function<void(const StepReport&)> on_step;
  /// At each logging interval; loss and speed cover the steps since the last call.
  std::function<void(const StepReport&)> on_log;
  std::function<void(int64_t rows_done, int64_t rows)> on_evaluating;
  /// The loss is per supervised token.
  std::function<void(int64_t step, double loss)> on_evaluated;
  /// Asks for a checkpoint. Saving the final model is left to the caller.
  std::function<void(int64_t step)> on_save;
};

/// Trains to the last step. With `eval_rows`, it evaluates at the settings' interval and at the
/// end.
void train(Session& session, Sampler& sampler, const RowFile* eval_rows, const Events& events);

}  // namespace trimtab
