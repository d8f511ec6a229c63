#include "train/sampling.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "core/dtype.h"

namespace trimtab {

std::int32_t choose_word(std::span<const float> logits, const Sampling& sampling, RandomKey key) {
  const auto best = std::ranges::max_element(logits);
  if (std::isinf(*best) || std::ranges::any_of(logits, [](float x) { return std::isnan(x); }))
    return kNoWord;
  if (sampling.temperature == 0) return static_cast<std::int32_t>(best - logits.begin());

  std::vector<std::int32_t> words(logits.size());
  std::iota(words.begin(), words.end(), 0);
  const auto likelier = [&](std::int32_t a, std::int32_t b) {
    return std::pair(logits[index_of(a)], b) > std::pair(logits[index_of(b)], a);
  };
  if (0 < sampling.top_k && sampling.top_k < std::ssize(words)) {
    std::ranges::partial_sort(words, words.begin() + sampling.top_k, likelier);
    words.resize(index_of(sampling.top_k));
  } else if (sampling.top_p < 1) {
    std::ranges::sort(words, likelier);
  }
  std::vector<double> sums(words.size());
  std::transform_inclusive_scan(
      words.begin(), words.end(), sums.begin(), std::plus{}, [&](std::int32_t word) {
        return std::exp((logits[index_of(word)] - *best) / sampling.temperature);
      });
  const double kept = *std::ranges::lower_bound(sums, sampling.top_p * sums.back());
  const double share = static_cast<double>((key.bits() >> 11U) + 1) * 0x1p-53;
  return words[index_of(std::ranges::lower_bound(sums, share * kept) - sums.begin())];
}

}  // namespace trimtab
