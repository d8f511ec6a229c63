#include "memory/timeline.h"

#include <algorithm>
#include <ranges>
#include <span>
#include <utility>

#include "ops/kinds/control.h"
#include "ops/kinds/head.h"

namespace trimtab {
namespace {

bool is_of_head(const Op& op) {
  return op.is<ops::HeadLoss, ops::HeadStatistics, ops::HeadBackward>();
}

Stretch thinned(Stretch stretch, std::span<const PurposeBytes> moments, int64_t ops_a_point) {
  stretch.ops = std::ssize(moments);
  const int64_t points = ceil_div(stretch.ops, ops_a_point);
  for (int64_t point = 0; point < points; ++point) {
    const auto [first, count] = Cut::of(stretch.ops, points, point);
    stretch.first_ops.push_back(first);
    stretch.contents.push_back(
        std::ranges::max(moments.subspan(index_of(first), index_of(count)), {}, total));
  }
  return stretch;
}

}  // namespace

std::vector<Stretch> step_timeline(const Program& program, int64_t points) {
  // Of the segments for a long row, the top layer's backward stands for all.
  std::vector<const Segment*> shown;
  int64_t ops = 0;
  bool has_tile = false;
  for (const Segment& segment : program.segments) {
    if (segment.phase != Phase::Train) continue;
    if (segment.name.starts_with(kTilePrefix) &&
        (segment.name.find(".backward.") == std::string::npos || std::exchange(has_tile, true)))
      continue;
    shown.push_back(&segment);
    ops += std::ssize(segment.ops);
  }
  const int64_t ops_a_point = ceil_div(ops, std::max<int64_t>(points, 1));

  std::vector<Stretch> timeline;
  for (const Segment* one : shown) {
    const Segment& segment = *one;
    const std::vector<PurposeBytes> moments = device_contents(program, segment);
    auto done = moments.begin();
    const auto add = [&](const std::string& name, std::vector<Op>::const_iterator until) {
      const auto end = moments.begin() + (until - segment.ops.begin());
      if (end != done) timeline.push_back(thinned({segment.name, name}, {done, end}, ops_a_point));
      done = end;
    };
    const auto head = std::ranges::find_if(segment.ops, is_of_head);
    if (head == segment.ops.end()) {
      add(segment.name, segment.ops.end());
      continue;
    }
    add("forward", head);
    auto after = std::ranges::find_if(std::views::reverse(segment.ops), is_of_head).base();
    while (after != segment.ops.end() && after->is<ops::Release>()) ++after;
    add("loss", after);
    add("backward", segment.ops.end());
  }
  return timeline;
}

}  // namespace trimtab
