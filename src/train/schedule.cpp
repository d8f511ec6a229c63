#include "train/schedule.h"

#include <algorithm>
#include <cmath>
#include <numbers>

namespace trimtab {
namespace {

double factor(Schedule schedule, double done, double warmup, double total) {
  if (schedule == Schedule::Constant) return 1;
  if (done < warmup) return done / warmup;
  const double progress = (done - warmup) / std::max(1.0, total - warmup);
  if (schedule == Schedule::Linear) return 1 - progress;
  if (schedule == Schedule::Cosine) return (1 + std::cos(std::numbers::pi * progress)) / 2;
  return 1;
}

/// DeepSpeed steps its scheduler after the update, from an index of -1: with a warm-up, the first
/// two updates have the least rate. It refuses a warm-up of 0; here that starts at the peak.
double warmup_rate(const WarmupSchedule& schedule, double done, std::int64_t run_total) {
  const auto total =
      static_cast<double>(schedule.total_steps > 0 ? schedule.total_steps : run_total);
  const std::int64_t steps = steps_of(schedule.warmup, run_total);
  const auto warmup = static_cast<double>(steps == 1 ? 2 : steps);
  const double index = warmup > 0 ? done - 1 : done;
  const double rise = schedule.peak - schedule.floor;
  if (index < 0) return schedule.decay == Schedule::Cosine ? 0 : schedule.floor;
  if (index < warmup) {
    return schedule.floor +
           rise * (schedule.logarithmic ? std::log(index + 1) / std::log(warmup) : index / warmup);
  }
  const double length = std::max(1.0, total - warmup);
  if (schedule.decay == Schedule::Linear)
    return schedule.floor + rise * std::max(0.0, (total - index) / length);
  if (schedule.decay != Schedule::Cosine) return schedule.peak;
  const double wave =
      (1 + std::cos(std::numbers::pi * std::min(1.0, (done - warmup) / length))) / 2;
  return schedule.peak * (schedule.end_ratio + (1 - schedule.end_ratio) * wave);
}

}  // namespace

std::int64_t steps_of(double count_or_fraction, std::int64_t total) {
  return std::llround(count_or_fraction < 1
                          ? std::ceil(count_or_fraction * static_cast<double>(total))
                          : count_or_fraction);
}

double learning_rate_at(const RunSettings& settings, std::int64_t done, std::int64_t total) {
  if (settings.warmup_schedule)
    return warmup_rate(*settings.warmup_schedule, static_cast<double>(done), total);
  return settings.learning_rate * factor(settings.schedule, static_cast<double>(done),
                                         static_cast<double>(steps_of(settings.warmup, total)),
                                         static_cast<double>(total));
}

}  // namespace trimtab
