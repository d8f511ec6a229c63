#include "train/loop.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "core/stopwatch.h"
#include "core/text.h"
#include "train/schedule.h"
#include "trimtab/error.h"

namespace trimtab {
namespace {

/// The steps since the last log line.
struct Window {
  double steps = 0;
  double loss = 0;
  double tokens = 0;
  double seconds = 0;
};

void evaluate(Session& session, const RowFile& file, int64_t step, const Events& events) {
  const int64_t batch_size = session.settings().eval_batch_size;
  double loss = 0;
  int64_t supervised = 0;
  for (int64_t first = 0; first < file.size(); first += batch_size) {
    events.on_evaluating(first, file.size());
    RowList rows(static_cast<std::size_t>(std::min(batch_size, file.size() - first)));
    std::iota(rows.begin(), rows.end(), first);
    loss += session.loss_sum(file, rows);
    for (const int64_t row : rows) supervised += file.supervised(row);
  }
  if (!std::isfinite(loss)) {
    throw Error(cat("the evaluation loss after step ", step, " is not finite; ",
                    step == 0 ? "check the model's weights for NaN and infinity"
                              : "try a lower learning_rate"));
  }
  events.on_evaluated(step, loss / static_cast<double>(std::max<int64_t>(supervised, 1)));
}

}  // namespace

void train(Session& session, Sampler& sampler, const RowFile* eval_rows, const Events& events) {
  const RowFile& rows = sampler.rows();
  if (rows.size() == 0) throw InputError("there are no rows to train on");
  const RunSettings& settings = session.settings();
  const auto per_epoch = static_cast<double>(sampler.steps_per_epoch());
  const int64_t total = settings.max_steps > 0
                            ? settings.max_steps
                            : std::llround(std::ceil(settings.epochs * per_epoch));

  if (eval_rows != nullptr && settings.eval_on_start) evaluate(session, *eval_rows, 0, events);
  Window window;
  for (int64_t step = 1; step <= total; ++step) {
    const auto due = [&](const Interval& interval) {
      const int64_t period =
          interval.each_epoch ? sampler.steps_per_epoch() : steps_of(interval.steps, total);
      return period > 0 && (step % period == 0 || step == total);
    };
    const Stopwatch watch;
    const double rate = learning_rate_at(settings, session.updates(), total);
    const StepResult result = session.train_step(rows, sampler.rows_of(step - 1), step, rate);
    const double seconds = watch.seconds();
    const auto tokens = static_cast<double>(result.tokens);

    StepReport report{result,          step, total, static_cast<double>(step) / per_epoch, rate,
                      tokens / seconds};
    events.on_step(report);
    window = {window.steps + 1, window.loss + result.loss, window.tokens + tokens,
              window.seconds + seconds};
    if (due(settings.log)) {
      report.loss = window.loss / window.steps;
      report.tokens_per_second = window.tokens / window.seconds;
      events.on_log(report);
      window = {};
    }
    if (eval_rows != nullptr && (due(settings.evaluate) || step == total))
      evaluate(session, *eval_rows, step, events);
    if (due(settings.save)) events.on_save(step);
  }
}

}  // namespace trimtab
