#pragma once

#include <cstdint>
#include <span>
#include <vector>

namespace trimtab {

/// Row numbers.
using RowList = std::vector<std::int64_t>;

/// Packs items, unpadded and whole, into few bins of `capacity` by best-fit decreasing. A bin lists
/// positions in `lengths`, its longest item first.
std::vector<RowList> pack(std::span<const std::int64_t> lengths, std::int64_t capacity);

}  // namespace trimtab
