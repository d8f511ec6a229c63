#pragma once

// How the cpu set cuts its products, on each thread. Their scratch follows from these.

#include "core/dtype.h"

namespace trimtab::cpu_tile {

/// The most rows and columns of a tile of the result, and the most depth that is summed at once.
inline constexpr int64_t kHeight = 1152;
inline constexpr int64_t kWidth = 384;
inline constexpr int64_t kDepth = 576;
/// Floats in a block of the right operand, which has to stay in an L2 cache of 512 KiB.
inline constexpr int64_t kBlock = kDepth * 128;
/// Rows of the left operand that are copied at once, if it is narrow or transposed.
inline constexpr int64_t kRows = 48;
/// Every instruction set's panel width divides this.
inline constexpr int64_t kWidestPanel = 64;

/// Queries whose attention scores exist at once. Few waste less on the masked triangle, and many
/// read the keys less often.
constexpr int64_t queries(int64_t row_length) { return row_length <= 512 ? 48 : 96; }

/// Rows of scores have room for a last whole vector, and are an odd number of cache lines apart.
constexpr int64_t score_stride(int64_t keys) { return round_up(keys, 32) + 16; }

}  // namespace trimtab::cpu_tile
