#pragma once

#include <cstdint>

namespace trimtab {

/// Whether the row of token i is longer than `context`: then one of its tokens has that position.
constexpr bool is_in_long_row(const std::int32_t* positions, std::int64_t stride,
                              std::int64_t tokens, std::int64_t i, std::int64_t context) {
  const std::int64_t at_context = i - positions[i * stride] + context;
  return at_context <= i || (at_context < tokens && positions[at_context * stride] == context);
}

}  // namespace trimtab
