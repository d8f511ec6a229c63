#include "train/loop.h"

#include <c10/util/ScopeExit.h>

#include <algorithm>
#include <cmath>
#include <numeric>
#include <utility>

#include "core/stopwatch.h"
#include "core/text.h"
#include "train/divergence.h"
#include "train/schedule.h"
#include "trimtab/error.h"

namespace trimtab {
namespace {

int64_t total_steps(const Sampler& sampler, const RunSettings& settings) {
  if (settings.max_steps > 0) return settings.max_steps;
  return std::llround(std::ceil(settings.epochs * static_cast<double>(sampler.steps_per_epoch())));
}

/// 0 for never.
int64_t period_of(const Interval& interval, const Sampler& sampler, int64_t total) {
  return interval.each_epoch ? sampler.steps_per_epoch() : steps_of(interval.steps, total);
}

class Loop {
 public:
  Loop(Session& session, Sampler& sampler, const RowFile* eval_rows, const Events& events)
      : session_(session),
        sampler_(sampler),
        eval_rows_(eval_rows),
        events_(events),
        settings_(session.settings()),
        progress_(session.progress()),
        first_step_(progress_.step),
        total_(total_steps(sampler, settings_)) {}

  bool run() {
    session_.set_watch([this](double done, double seconds) {
      constexpr double kNoticed = 1;
      constexpr double kPatience = 5;
      if (seconds < kNoticed) return false;
      events_.on_working(done);
      return seconds * (1 - done) > kPatience * done && events_.should_stop();
    });
    const auto unwatch = c10::make_scope_exit([&] { session_.set_watch(nullptr); });
    try {
      return run_steps();
    } catch (const Interrupted&) {
      if (progress_.step > 0) events_.on_save(progress_.step);
      return false;
    }
  }

 private:
  bool run_steps() {
    if (progress_.step == 0) progress_.evaluation_pending = settings_.eval_on_start;
    conclude_step(/*save=*/false);
    while (!stopping_ && !finishing_ && progress_.step < total_) {
      take_step();
      progress_.evaluation_pending = due(settings_.evaluate) || progress_.step == total_;
      conclude_step(due(settings_.save));
    }
    return finishing_ || !stopping_;
  }

  [[nodiscard]] bool due(const Interval& interval) const {
    const int64_t period = period_of(interval, sampler_, total_);
    return period > 0 && (progress_.step % period == 0 || progress_.step == total_);
  }

  bool stops() { return stopping_ = stopping_ || session_.on_any_rank(events_.should_stop()); }

  void take_step() {
    const Stopwatch watch;
    const int64_t step = progress_.step + 1;
    const double rate = learning_rate_at(settings_, progress_.updates, total_);
    const StepResult result =
        session_.train_step(sampler_.rows(), sampler_.rows_of(step - 1), step, rate);
    const double seconds = watch.seconds();
    if (is_usual(result.loss, session_.vocabulary(), progress_))
      went_well(result.loss, step - 1, progress_);
    const auto tokens = static_cast<double>(result.tokens);
    const double epoch =
        static_cast<double>(step) / static_cast<double>(sampler_.steps_per_epoch());
    StepReport report{result, step, total_, epoch, rate, tokens / seconds};
    events_.on_step(report);

    ++progress_.unlogged_steps;
    progress_.unlogged_loss += result.loss;
    progress_.unlogged_metrics += result.metrics;
    unlogged_tokens_ += tokens;
    unlogged_seconds_ += seconds;
    if (!due(settings_.log)) return;
    report.loss = progress_.unlogged_loss / static_cast<double>(progress_.unlogged_steps);
    report.tokens_per_second = unlogged_tokens_ / unlogged_seconds_;
    report.metrics = std::exchange(progress_.unlogged_metrics, {});
    events_.on_log(report);
    progress_.unlogged_steps = 0;
    progress_.unlogged_loss = unlogged_tokens_ = unlogged_seconds_ = 0;
  }

  void conclude_step(bool save) {
    if (eval_rows_ == nullptr) progress_.evaluation_pending = false;
    if (progress_.evaluation_pending) {
      const auto go_on = [&](int64_t done) {
        events_.on_evaluating(done, eval_rows_->size());
        return !stops();
      };
      if (const std::optional<Means> means = evaluate(session_, *eval_rows_, go_on))
        save |= record(*means);
    }
    if (events_.requests && !progress_.evaluation_pending) follow_requests(save);
    const bool ends_with_one =
        finishing_ ? period_of(settings_.save, sampler_, total_) > 0 : stops();
    if (!(ends_with_one || save) || progress_.step == 0) return;
    events_.on_save(progress_.step);
    stops();
  }

  void follow_requests(bool save) {
    const int64_t step = progress_.step;
    Requests wanted;
    const auto ask = [&] {
      const Requests more = events_.requests();
      wanted = {more.evaluate, wanted.save || more.save, wanted.finish || more.finish, more.stop};
    };
    const auto carry_out = [&] {
      ask();
      if (wanted.evaluate && !wanted.stop && evaluated_step_ != step && eval_rows_ != nullptr) {
        evaluated_step_ = step;
        const auto means = evaluate(session_, *eval_rows_, [](int64_t) { return true; });
        events_.on_evaluated(step, means.value_or(Means{}), /*scheduled=*/false);
        ask();
      }
      if (step > first_step_ && (save || wanted.save)) {
        events_.on_save(step);
        ask();
      }
    };
    carry_out();
    if (step > first_step_ && step % sampler_.steps_per_epoch() == 0) {
      events_.after_epoch();
      carry_out();
    }
    finishing_ = wanted.finish && !wanted.stop;
    if (!wanted.finish && !wanted.stop && step < total_) events_.before_step(step + 1);
  }

  /// Returns whether the weights have to be kept, as the best so far.
  bool record(const Means& means) {
    const double loss = means.at(kLoss).value();
    progress_.evaluation_pending = false;
    evaluated_step_ = progress_.step;
    events_.on_evaluated(progress_.step, means, /*scheduled=*/true);
    const bool best =
        settings_.keep_best && (progress_.best_step == 0 || loss < progress_.best_loss);
    if (best) std::tie(progress_.best_step, progress_.best_loss) = std::pair(progress_.step, loss);
    return best;
  }

  Session& session_;
  Sampler& sampler_;
  const RowFile* eval_rows_;
  const Events& events_;
  const RunSettings& settings_;
  Progress& progress_;
  int64_t first_step_;
  int64_t total_;
  int64_t evaluated_step_ = -1;
  bool finishing_ = false;
  bool stopping_ = false;
  double unlogged_tokens_ = 0;
  double unlogged_seconds_ = 0;
};

}  // namespace

std::optional<Means> evaluate(Session& session, const RowFile& file,
                              const std::function<bool(int64_t)>& go_on) {
  const int64_t batch_size = session.settings().eval_batch_size;
  Means means;
  for (int64_t first = 0; first < file.size(); first += batch_size) {
    if (!go_on(first)) return {};
    RowList rows(static_cast<std::size_t>(std::min(batch_size, file.size() - first)));
    std::iota(rows.begin(), rows.end(), first);
    means += session.evaluate(file, rows);
  }
  if (const int64_t step = session.progress().step; !std::isfinite(means[kLoss].sum)) {
    if (step > 0) throw Diverged(cat("the evaluation loss after step ", step, " is not finite; "));
    throw Error(
        "the evaluation loss is not finite; check the model's weights for NaN and infinity");
  }
  return means;
}

void judge_last_update(Session& session, Sampler& sampler) {
  Progress& progress = session.progress();
  if (progress.sound_step == progress.step) return;
  const RowList rows = sampler.rows_of(progress.sound_step);  // whose loss was usual
  const double loss = session.evaluate(sampler.rows(), rows).at(kLoss).value();
  if (!std::isfinite(loss))
    throw Diverged(cat("the loss after step ", progress.step, " is not finite; "));
  if (is_usual(loss, session.vocabulary(), progress)) went_well(loss, progress.step, progress);
}

RowList rows_to_come(Sampler& sampler, const RunSettings& settings, int64_t done) {
  const int64_t size = sampler.rows().size();
  // Two epochs' steps hold a whole one.
  const int64_t end =
      std::min(total_steps(sampler, settings), done + 2 * sampler.steps_per_epoch());
  std::vector<bool> comes(index_of(size));
  for (int64_t step = done; step < end; ++step) {
    for (const int64_t row : sampler.rows_of(step)) comes[index_of(row)] = true;
  }
  RowList rows;
  for (int64_t row = 0; row < size; ++row) {
    if (comes[index_of(row)]) rows.push_back(row);
  }
  return rows;
}

Remainder remainder_of(const Sampler& sampler, const RunSettings& settings, int64_t done) {
  const int64_t total = total_steps(sampler, settings);
  const int64_t period = period_of(settings.save, sampler, total);
  return {total - done, period > 0 && done < total ? ceil_div(total, period) - done / period : 0};
}

bool train(Session& session, Sampler& sampler, const RowFile* eval_rows, const Events& events) {
  if (sampler.rows().size() == 0) throw InputError("there are no rows to train on");
  return Loop(session, sampler, eval_rows, events).run();
}

}  // namespace trimtab
