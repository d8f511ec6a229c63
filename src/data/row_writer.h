#pragma once

#include <span>

#include "core/file.h"

namespace trimtab {

/// Adds a row to the end of a file, in the form that RowFile reads.
inline void append_row(const File& file, std::span<const std::int32_t> ids,
                       std::span<const std::int32_t> labels) {
  const auto length = static_cast<std::int32_t>(ids.size());
  for (const std::span<const std::int32_t> words : {{&length, 1}, ids, labels})
    file.write(file.size(), words.data(), static_cast<std::int64_t>(words.size_bytes()));
}

}  // namespace trimtab
