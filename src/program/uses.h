#pragma once

// What the verifier knows of accesses to buffers.

#include <map>
#include <vector>

#include "ops/op.h"

namespace trimtab {

struct Use {
  View view;
  Access access;
};

/// An op's operands, then its scratch.
std::vector<Use> uses_of(const Op& op);

/// The parts of a buffer's width that hold a value.
class Written {
 public:
  /// In a `shared` buffer, the other ranks write their parts of the view too.
  void add(const View& view, bool shared);
  [[nodiscard]] bool covers(const View& view) const;

 private:
  /// Disjoint intervals that do not touch: ends by beginnings.
  using Intervals = std::map<int64_t, int64_t>;

  Intervals on_all_ranks_;
  std::map<std::pair<int, int64_t>, Intervals> in_own_part_;  ///< By parts and their stride.
};

}  // namespace trimtab
