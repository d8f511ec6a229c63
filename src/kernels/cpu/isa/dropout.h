#pragma once

#include "core/random.h"
#include "kernels/cpu/isa/vector.h"

namespace trimtab::cpu::TRIMTAB_ISA {

/// The factors that dropout puts on the channels of one key.
class Mask {
 public:
  Mask(const std::uint32_t* key, float probability)
      : low_(key[0]),
        high_(key[1]),
        threshold_(dropout::threshold(probability)),
        kept_(1 / (1 - probability)) {}

  [[nodiscard]] C10_ALWAYS_INLINE Vec at(int64_t first) const {
    Bits channels;
    for (std::uint32_t lane = 0; lane < kLanes; ++lane) channels[lane] = lane;
    channels += static_cast<std::uint32_t>(first);
    const Bits draws = dropout::word(low_, high_, channels) >> 8U;
    return from_bits(bits_of(Vec(kept_)) &
                     reinterpret_cast<Bits>(draws >= static_cast<std::uint32_t>(threshold_)));
  }

 private:
  std::uint32_t low_;
  std::uint32_t high_;
  std::int32_t threshold_;
  float kept_;
};

}  // namespace trimtab::cpu::TRIMTAB_ISA
