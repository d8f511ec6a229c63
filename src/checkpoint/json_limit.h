#pragma once

#include <algorithm>
#include <string_view>

namespace trimtab {

/// A parsed value takes some 80 bytes, and as little as one byte of text, so a limit on a file's
/// size alone would let it take gigabytes. This counts commas and opening brackets, up to 2^22.
inline bool has_too_many_values(std::string_view json) {
  constexpr std::ptrdiff_t kMostValues = 4 * 1024 * 1024;
  const auto precedes_value = [](char mark) { return mark == ',' || mark == '[' || mark == '{'; };
  return std::ranges::count_if(json, precedes_value) > kMostValues;
}

}  // namespace trimtab
