#pragma once

// Counter-based random numbers. A value depends on its key alone, never on what was drawn before,
// so packing, threads and recomputation cannot change it.

#include <cmath>
#include <cstdint>
#include <numbers>
#include <string_view>

namespace trimtab {

/// Keeps the uses of one seed apart.
enum class RandomUse : std::uint8_t { Shuffle, Dropout, Initialise, Rounding, Sampling };

class RandomKey {
 public:
  constexpr RandomKey(std::uint64_t seed, RandomUse use)
      : bits_(mix(mix(seed) + static_cast<std::uint64_t>(use))) {}

  [[nodiscard]] constexpr RandomKey with(std::int64_t counter) const {
    return RandomKey(mix(bits_ ^ mix(static_cast<std::uint64_t>(counter))));
  }

  [[nodiscard]] constexpr RandomKey with(std::string_view name) const {
    RandomKey key = *this;
    for (const char letter : name) key = key.with(static_cast<unsigned char>(letter));
    return key;
  }

  [[nodiscard]] constexpr std::uint64_t bits() const { return bits_; }

  /// Uniform in (-1, 1).
  [[nodiscard]] float uniform() const { return 2 * unit(bits_) - 1; }

  /// Standard normal, by the Box-Muller transform.
  [[nodiscard]] float normal() const {
    return std::sqrt(-2 * std::log(unit(bits_))) *
           std::cos(2 * std::numbers::pi_v<float> * unit(bits_ >> 32U));
  }

 private:
  explicit constexpr RandomKey(std::uint64_t bits) : bits_(bits) {}

  /// The low 23 bits as a number strictly between 0 and 1.
  static float unit(std::uint64_t bits) {
    return (static_cast<float>(bits & 0x7FFFFFU) + 0.5F) * 0x1p-23F;
  }

  /// One step of SplitMix64.
  static constexpr std::uint64_t mix(std::uint64_t x) {
    x += 0x9E3779B97F4A7C15ULL;
    x = (x ^ (x >> 30U)) * 0xBF58476D1CE4E5B9ULL;
    x = (x ^ (x >> 27U)) * 0x94D049BB133111EBULL;
    return x ^ (x >> 31U);
  }

  std::uint64_t bits_;
};

/// The dropout mask. It needs 32-bit arithmetic only, which every vector unit has.
namespace dropout {

inline constexpr std::uint32_t kSpread = 0x9E3779B9U;
inline constexpr std::uint32_t kFirstMultiplier = 0x85EBCA6BU;
inline constexpr std::uint32_t kSecondMultiplier = 0xC2B2AE35U;

/// A random word for one channel of the token whose key is (`low`, `high`), or a vector of them.
template <class Words>
[[gnu::always_inline]] constexpr Words word(std::uint32_t low, std::uint32_t high, Words channel) {
  Words x = (channel * kSpread + low) ^ high;
  x = (x ^ (x >> 16U)) * kFirstMultiplier;
  return (x ^ (x >> 13U)) * kSecondMultiplier;
}

/// Its upper 24 bits.
constexpr std::int32_t draw(std::uint32_t low, std::uint32_t high, std::uint32_t channel) {
  return static_cast<std::int32_t>(word(low, high, channel) >> 8U);
}

/// A channel is kept when its draw is at least this.
constexpr std::int32_t threshold(float probability) {
  return static_cast<std::int32_t>(probability * 0x1p24F);
}

}  // namespace dropout
}  // namespace trimtab
