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

/// What is wanted of the loop beyond its schedule, by any rank.
struct Requests {
  bool evaluate = false;
  bool save = false;
  bool finish = false;  ///< The run ends early, and well.
  bool stop = false;
};

/// What the loop tells its caller on every rank, always between steps. An exception from one ends
/// the run.
struct Events {
  std::function<void(const StepReport&)> on_step;
  /// At each logging interval; loss, metrics and speed cover the steps since the last call.
  std::function<void(const StepReport&)> on_log;
  std::function<void(int64_t rows_done, int64_t rows)> on_evaluating;
  /// Only a `scheduled` evaluation can be the best.
  std::function<void(int64_t step, const Means& means, bool scheduled)> on_evaluated;
  /// Asks for a checkpoint, perhaps twice. Saving the final model is left to the caller.
  std::function<void(int64_t step)> on_save;
  /// Asked between steps and between evaluation batches. If any rank says so, all save and stop.
  std::function<bool()> should_stop;

  /// Within a step or an evaluation's batch that has taken a while. That is given up for a stop
  /// if it would take long to finish.
  std::function<void(double done)> on_working = [](double) {};

  /// If set, it is asked after each of the events above, and has to answer alike on all ranks. Only
  /// then are the other two called, when all that belongs to the step before is done.
  std::function<Requests()> requests;
  std::function<void()> after_epoch;
  std::function<void(int64_t step)> before_step;
};

/// The loss and the objective's metrics. Before each batch `go_on` is told the rows done; if it
/// says no, which it has to on all ranks alike, there is no result.
std::optional<Means> evaluate(Session& session, const RowFile& file,
                              const std::function<bool(int64_t)>& go_on);

/// No step follows a run's last update, so a forward pass says whether `sound_step` can be that
/// step. It throws if the loss is not finite.
void judge_last_update(Session& session, Sampler& sampler);

/// Those that the run trains from `done` steps on, sorted.
RowList rows_to_come(Sampler& sampler, const RunSettings& settings, int64_t done);

/// What is left of a run after `done` steps.
struct Remainder {
  int64_t steps;
  int64_t checkpoints;  ///< At the settings' interval.
};
Remainder remainder_of(const Sampler& sampler, const RunSettings& settings, int64_t done);

/// Trains from the session's progress to the last step, and returns false if it was stopped. With
/// `eval_rows`, it evaluates at the settings' interval and at the end.
bool train(Session& session, Sampler& sampler, const RowFile* eval_rows, const Events& events);

}  // namespace trimtab
