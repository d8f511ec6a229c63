#pragma once

// oneDNN's bf16 micro-kernels, as LibTorch exports them. It generates one for each shape and thread
// and never frees it, so they are called on five shapes only.

#include <cstdint>

namespace trimtab::cpu::onednn {

/// Of the result. The right operand is a panel of that width.
inline constexpr std::int64_t kRows = 32;
inline constexpr std::int64_t kCols = 64;
/// In pairs. The depth of a call is a power of two between these.
inline constexpr std::int64_t kLeastDepth = 16;
inline constexpr std::int64_t kMostDepth = 256;
inline constexpr std::int64_t kStride = kMostDepth + 16;  ///< Of the left operand's rows.

bool uses_amx();
/// A program that trimtab runs in may switch oneDNN off at any time.
bool is_enabled();

/// sums += a panel
void add_product(const float* a, const float* panel, std::int64_t depth, float* sums);

/// Gives up AMX's registers. Other code on this thread may then set them up as it needs.
void release();

}  // namespace trimtab::cpu::onednn
