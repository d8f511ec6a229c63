#pragma once

#include "core/dtype.h"

namespace trimtab {

/// A matrix in 4 bits, as one flat buffer of 32-bit words. It carries its own tables, so a kernel
/// needs nothing else, and ZeRO and offload move it without knowing what it is.
///
/// Element i, in row-major order, is `levels[code of i] * scale`. Without nesting the scale is
/// `scales[i / block]`, a float. With it that is a byte, and the scale is
/// `nested_levels[byte] * nested_scales[i / nested_block] + offset`, rounded after each step.
struct Nf4Layout {
  int64_t elements = 0;
  int64_t block = 64;  ///< This and the next are powers of two, perhaps 1.
  int64_t nested_block = 0;

  // Where each part starts, in words.
  static constexpr int64_t kLevels = 0;         ///< 16 floats.
  static constexpr int64_t kNestedLevels = 16;  ///< 256 floats.
  static constexpr int64_t kOffset = 272;       ///< One float.
  static constexpr int64_t kCodes = 288;        ///< Two to a byte, the first in the high half.

  [[nodiscard]] int64_t scales() const { return kCodes + words_for(ceil_div(elements, 2)); }
  [[nodiscard]] int64_t nested_scales() const {
    return scales() + words_for(ceil_div(elements, block) * (nested_block > 0 ? 1 : 4));
  }
  [[nodiscard]] int64_t words() const {
    return nested_scales() +
           (nested_block > 0 ? words_for(4 * ceil_div(elements, nested_block)) : 0);
  }

 private:
  /// Each part starts on 16 bytes.
  static constexpr int64_t words_for(int64_t bytes) { return round_up(bytes, 16) / 4; }
};

}  // namespace trimtab
