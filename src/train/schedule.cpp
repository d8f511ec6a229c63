#include "train/schedule.h"

#include <algorithm>
#include <cmath>
#include <numbers>

namespace trimtab {
namespace {

/// From 1 down to 0, which a cosine reaches after half a cycle.
double falling(Ramp ramp, double progress, double cycles = 0.5) {
  if (ramp == Ramp::Cosine) return (1 + std::cos(2 * std::numbers::pi * cycles * progress)) / 2;
  return 1 - (ramp == Ramp::Linear ? progress : std::sqrt(progress));
}

double warmup_stable_decay(const ScheduleArguments& given, double done, double warmup,
                           double total) {
  if (done < warmup)
    return std::lerp(given.min_lr_ratio, 1, falling(given.warmup_type, 1 - done / warmup));
  const auto decay = static_cast<double>(given.num_decay_steps);
  const double start = given.num_stable_steps
                           ? warmup + static_cast<double>(*given.num_stable_steps)
                           : total - decay;
  if (done < start) return 1;
  if (done >= start + decay) return given.min_lr_ratio;
  return std::lerp(
      given.min_lr_ratio, 1,
      falling(given.decay_type, (done - start) / decay, given.num_cycles.value_or(0.5)));
}

double transformers_rate(const RunSettings& settings, double done, double warmup, double total) {
  using enum Schedule;
  const ScheduleArguments& given = settings.schedule_arguments;
  const Schedule schedule = settings.schedule;
  const double peak = settings.learning_rate;
  if (schedule == Constant) return peak;
  if (schedule == WarmupStableDecay) return peak * warmup_stable_decay(given, done, warmup, total);
  const double counted = schedule == CosineWarmupWithMinLr ? done + 1 : done;
  if (done < warmup && given.warmup_lr_rate)
    return peak * std::lerp(*given.warmup_lr_rate, 1, done / std::max(1.0, warmup - 1));
  if (done < warmup) return peak * (counted / warmup);

  const double progress = (counted - warmup) / std::max(1.0, total - warmup);
  if (schedule == ConstantWithWarmup) return peak;
  if (schedule == Linear) return peak * (1 - progress);
  if (schedule == Polynomial)
    return std::lerp(given.lr_end, peak, std::pow(1 - progress, given.power));
  if (schedule == CosineWithRestarts)
    return peak * falling(Ramp::Cosine, std::fmod(given.num_cycles.value_or(1) * progress, 1));
  if (schedule == InverseSqrt) {
    const double usual = warmup > 0 ? warmup : 10000;
    const double scale = given.timescale ? static_cast<double>(*given.timescale) : usual;
    return peak / std::sqrt(1 + (done - warmup) / scale);
  }
  const double floor = given.min_lr + given.min_lr_rate * peak;
  return floor + (peak - floor) * falling(Ramp::Cosine, progress, given.num_cycles.value_or(0.5));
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
  return transformers_rate(settings, static_cast<double>(done),
                           static_cast<double>(steps_of(settings.warmup, total)),
                           static_cast<double>(total));
}

}  // namespace trimtab
