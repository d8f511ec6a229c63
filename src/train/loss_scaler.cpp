#include "train/loss_scaler.h"

#include <algorithm>

#include "core/text.h"
#include "trimtab/error.h"

namespace trimtab {

void LossScaler::overflowed() {
  constexpr double kLeastHalf = 0x1p-24;
  if (!settings_.dynamic) return;
  clean_steps_ = 0;
  if (patience_ > 1) {
    --patience_;
    return;
  }
  if (scale_ <= std::max(settings_.least, kLeastHalf)) {
    throw Error(cat("the gradient overflows fp16 even at the least loss scale, ", scale_,
                    "; use bf16, or a lower learning_rate"));
  }
  scale_ = std::max(scale_ / 2, settings_.least);
}

void LossScaler::passed() {
  if (!settings_.dynamic) return;
  const std::int64_t counted = ++clean_steps_ - (settings_.by_deepspeed ? 1 : 0);
  const bool grows = counted > 0 && counted % settings_.window == 0;
  if (grows || settings_.consecutive_hysteresis) patience_ = settings_.hysteresis;
  if (grows) scale_ *= 2;
}

}  // namespace trimtab
