#pragma once

// How the cpu set cuts its products, on each thread. Their scratch follows from these, and so is
// the same on every processor. A word is one fp32 number, or two of bf16.

#include "core/dtype.h"

namespace trimtab::cpu_tile {

/// The most rows and columns of a tile of the result, and the most words that are summed at once.
inline constexpr int64_t kHeight = 1152;
inline constexpr int64_t kWidth = 384;
inline constexpr int64_t kDepth = 576;
/// Words in a block of the right operand. A smaller L2 cache gets narrower blocks.
inline constexpr int64_t kBlock = kDepth * 256;
/// Rows of the left operand that are copied at once.
inline constexpr int64_t kRows = 96;
/// Rows of a right operand that are decoded at once, and stay in the L1 cache until they are
/// packed.
inline constexpr int64_t kLines = 16;
/// Every instruction set's panel width divides this.
inline constexpr int64_t kWidestPanel = 64;
/// What oneDNN keeps of the five kernels that it generates for AMX. One takes about 21 KiB.
inline constexpr int64_t kGeneratedBytes = 256 * 1024;

/// Rows of a copy are whole vectors, and an odd number of cache lines apart.
constexpr int64_t padded_stride(int64_t words) { return round_up(words, 32) + 16; }

/// Attention takes this many queries against this many keys, whatever the length of their row.
inline constexpr int64_t kSpan = 384;
/// Queries whose scores exist at once. Few waste less on the masked triangle, and many read the
/// keys less often.
constexpr int64_t queries(int64_t row_length) { return row_length <= kSpan ? 48 : 96; }

}  // namespace trimtab::cpu_tile
