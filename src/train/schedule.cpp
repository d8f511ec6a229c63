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

}  // namespace

std::int64_t steps_of(double count_or_fraction, std::int64_t total) {
  return std::llround(count_or_fraction < 1
                          ? std::ceil(count_or_fraction * static_cast<double>(total))
                          : count_or_fraction);
}

double learning_rate_at(const RunSettings& settings, std::int64_t done, std::int64_t total) {
  return settings.learning_rate * factor(settings.schedule, static_cast<double>(done),
                                         static_cast<double>(steps_of(settings.warmup, total)),
                                         static_cast<double>(total));
}

}  // namespace trimtab
