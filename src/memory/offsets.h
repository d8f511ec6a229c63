#pragma once

#include <cstdint>
#include <span>
#include <vector>

namespace trimtab {

/// Bytes that are needed from time `first` to time `last`, both included.
struct Request {
  std::int64_t bytes;
  std::int64_t first;
  std::int64_t last;
};

/// Aligned offsets at which no two requests that overlap in time overlap in space.
std::vector<std::int64_t> assign_offsets(std::span<const Request> requests);

}  // namespace trimtab
