#pragma once

#include "core/dtype.h"

namespace trimtab {

/// Where a packed matrix has its numbers from. FP4 is NF4 with other levels. MXFP4 is held as 4-bit
/// codes whose nested levels are powers of two, and FP8 as byte codes with its blocks' scales
/// repeated for each row.
enum class PackedFormat : std::uint8_t { Nf4, Mxfp4, Fp8 };

/// A matrix in 4 or 8 bits, as one flat buffer of 32-bit words. It carries its own tables, so a
/// kernel needs nothing else, and ZeRO and offload move it without knowing what it is.
///
/// Element i, in row-major order, is `levels[code of i] * scale`. Without nesting the scale is
/// `scales[i / block]`, a float. With it that is a byte, and the scale is
/// `byte_levels[byte] * nested_scales[i / nested_block] + offset`, rounded after each step.
/// Byte codes are not nested, and their levels are `byte_levels`.
struct PackedLayout {
  int64_t elements = 0;
  int64_t block = 64;  ///< This and the next are powers of two, perhaps 1.
  int64_t nested_block = 0;
  PackedFormat format = PackedFormat::Nf4;

  // Where each part starts, in words.
  static constexpr int64_t kLevels = 0;       ///< 16 floats.
  static constexpr int64_t kByteLevels = 16;  ///< 256 floats.
  static constexpr int64_t kOffset = 272;     ///< One float.
  static constexpr int64_t kCodes = 288;      ///< Of two in a byte, the first is in the high half.

  [[nodiscard]] bool byte_codes() const { return format == PackedFormat::Fp8; }
  [[nodiscard]] int64_t code_bytes() const {
    return byte_codes() ? elements : ceil_div(elements, 2);
  }
  [[nodiscard]] int64_t scales() const { return kCodes + words_for(code_bytes()); }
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
