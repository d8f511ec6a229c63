#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "core/random.h"

namespace trimtab {

/// With Transformers' meanings.
struct Sampling {
  std::int64_t max_new_tokens = 256;
  double temperature = 0;  ///< 0 takes the likeliest word.
  std::int64_t top_k = 0;  ///< 0 for all.
  double top_p = 1;
};

inline constexpr std::int32_t kNoWord = -1;

/// kNoWord if a logit is NaN, or the highest is infinite.
std::int32_t choose_word(std::span<const float> logits, const Sampling& sampling, RandomKey key);

}  // namespace trimtab
