#pragma once

#include <string>
#include <vector>

#include "memory/planner.h"

namespace trimtab {

/// Consecutive ops of a segment: all of it, or a micro-batch's forward, loss or backward.
struct Stretch {
  std::string segment;
  std::string name;
  int64_t ops = 0;
  /// Each point stands for the ops from its first, counted within the stretch, to the next point's.
  std::vector<int64_t> first_ops;
  std::vector<PurposeBytes> contents;  ///< Of the device arena, at the fullest of a point's ops.
};

/// The training phase with each segment once, thinned to about `points` points. No peak is lost.
std::vector<Stretch> step_timeline(const Program& program, int64_t points);

}  // namespace trimtab
