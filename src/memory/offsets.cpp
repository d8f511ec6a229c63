#include "memory/offsets.h"

#include <algorithm>
#include <limits>
#include <numeric>
#include <tuple>

#include "memory/plan.h"

namespace trimtab {
namespace {

struct Placed {
  int64_t begin;
  int64_t end;
  int64_t first;
  int64_t last;
};

struct Layout {
  std::vector<int64_t> offsets;
  int64_t bytes = 0;
};

/// Takes requests by descending `priority`, and puts each in the tightest gap that holds it.
template <class Priority>
Layout best_fit(std::span<const Request> requests, const Priority& priority) {
  std::vector<std::size_t> order(requests.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, std::greater{},
                           [&](std::size_t i) { return priority(requests[i]); });

  Layout layout{std::vector<int64_t>(requests.size())};
  std::vector<Placed> placed;  // by offset
  for (const std::size_t i : order) {
    const Request& request = requests[i];
    const int64_t bytes = round_up(request.bytes, kAlignment);
    int64_t top = 0;
    int64_t offset = kUnplaced;
    int64_t tightest = std::numeric_limits<int64_t>::max();
    for (const Placed& other : placed) {
      if (other.last < request.first || request.last < other.first) continue;
      const int64_t gap = other.begin - top;
      if (gap >= bytes && gap < tightest) {
        tightest = gap;
        offset = top;
      }
      top = std::max(top, other.end);
    }
    if (offset == kUnplaced) offset = top;
    placed.insert(std::ranges::upper_bound(placed, offset, {}, &Placed::begin),
                  {offset, offset + bytes, request.first, request.last});
    layout.offsets[i] = offset;
    layout.bytes = std::max(layout.bytes, offset + bytes);
  }
  return layout;
}

}  // namespace

std::vector<int64_t> assign_offsets(std::span<const Request> requests) {
  // Largest first is the usual winner. Longest-lived first suits the stack that saved activations
  // form when a few short-lived buffers are larger than they are.
  Layout by_size =
      best_fit(requests, [](const Request& r) { return std::tuple(r.bytes, r.last - r.first); });
  Layout by_life =
      best_fit(requests, [](const Request& r) { return std::tuple(r.last - r.first, r.bytes); });
  return std::move(by_life.bytes < by_size.bytes ? by_life.offsets : by_size.offsets);
}

}  // namespace trimtab
