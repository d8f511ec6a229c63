#pragma once

#include <cstdint>

namespace trimtab {

/// How a long row is cut: see model/long_row.h.
struct TileShape {
  int64_t tile = 0;    ///< The most tokens of one.
  int ranks = 1;       ///< Of a context group.
  int64_t rounds = 0;  ///< The most of a sequence.
  int sequences = 1;   ///< Of a row.
  // These two are learned from the layers.
  int64_t window = 0;
  int64_t halo = 0;

  [[nodiscard]] int64_t round() const { return tile * ranks; }
  [[nodiscard]] int64_t tokens() const { return round() * rounds; }
};

}  // namespace trimtab
