#pragma once

#include <cstdint>
#include <string>

#include "core/file.h"

namespace trimtab {

/// XXH64, which keeps up with a fast disk on any processor. It finds accidents, not forgeries.
std::uint64_t checksum(const void* data, std::int64_t bytes, std::uint64_t seed = 0);

/// Of a range of a file, a MiB at a time: each piece's checksum is the seed of the next.
std::uint64_t checksum(const File& file, std::int64_t offset, std::int64_t bytes,
                       std::uint64_t seed = 0);

/// Sixteen lower-case digits.
std::string hex(std::uint64_t value);

}  // namespace trimtab
