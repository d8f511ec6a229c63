#include "train/loss_scaler.h"

#include <algorithm>

#include "core/text.h"
#include "trimtab/error.h"

namespace trimtab {

LossScaler::LossScaler(const LossScaling& settings, LossScalerState& state)
    : settings_(settings), state_(state) {
  if (state.scale <= 0 || !settings.dynamic) state = {settings.initial, settings.hysteresis};
}

void LossScaler::overflowed() {
  constexpr double kLeastHalf = 0x1p-24;
  if (!settings_.dynamic) return;
  state_.clean_steps = 0;
  if (state_.patience > 1) {
    --state_.patience;
    return;
  }
  if (state_.scale <= std::max(settings_.least, kLeastHalf)) {
    throw Error(cat("the gradient overflows fp16 even at the least loss scale, ", state_.scale,
                    "; use bf16, or a lower learning_rate"));
  }
  state_.scale = std::max(state_.scale / 2, settings_.least);
}

void LossScaler::passed() {
  if (!settings_.dynamic) return;
  const std::int64_t counted = ++state_.clean_steps - (settings_.by_deepspeed ? 1 : 0);
  const bool grows = counted > 0 && counted % settings_.window == 0;
  if (grows || settings_.consecutive_hysteresis) state_.patience = settings_.hysteresis;
  if (grows) state_.scale *= 2;
}

}  // namespace trimtab
