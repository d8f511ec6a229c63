#include "memory/offsets.h"

#include <algorithm>
#include <array>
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

using Order = std::vector<std::size_t>;

template <class Priority>
Order by_descending(std::span<const Request> requests, const Priority& priority) {
  Order order(requests.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, std::greater{},
                           [&](std::size_t i) { return priority(requests[i]); });
  return order;
}

/// The most that is alive at once, which no layout can beat.
int64_t least_bytes(std::span<const Request> requests) {
  std::vector<std::pair<int64_t, int64_t>> changes;
  for (const Request& request : requests) {
    changes.emplace_back(request.first, round_up(request.bytes, kAlignment));
    changes.emplace_back(request.last + 1, -round_up(request.bytes, kAlignment));
  }
  std::ranges::sort(changes);
  int64_t live = 0;
  int64_t most = 0;
  for (const auto& [time, change] : changes) most = std::max(most, live += change);
  return most;
}

/// What has been placed, so that a request need look only at those near its own time.
class Placements {
 public:
  explicit Placements(int64_t end_of_time) : step_(ceil_div(end_of_time, kWindows)) {}

  /// By offset: at least all that are alive between the two times.
  const std::vector<Placed>& around(int64_t first, int64_t last) {
    if (last / step_ <= first / step_ + 1) return windows_[index_of(first / step_)];
    const auto unsorted = all_.begin() + sorted_;
    std::ranges::sort(unsorted, all_.end(), {}, &Placed::begin);
    std::ranges::inplace_merge(all_, unsorted, {}, &Placed::begin);
    sorted_ = std::ssize(all_);
    return all_;
  }

  void add(const Placed& one) {
    all_.push_back(one);
    for (int64_t i = std::max<int64_t>(0, one.first / step_ - 1); i <= one.last / step_; ++i) {
      std::vector<Placed>& window = windows_[index_of(i)];
      window.insert(std::ranges::upper_bound(window, one.begin, {}, &Placed::begin), one);
    }
  }

 private:
  static constexpr int64_t kWindows = 32;

  int64_t step_;
  std::array<std::vector<Placed>, kWindows> windows_;  ///< Each spans two steps from its own.
  std::vector<Placed> all_;
  int64_t sorted_ = 0;
};

/// Takes the requests in order, and puts each in the tightest gap that holds it. One that finds
/// no gap goes on top of the others: hanging from `ceiling`, if it fits below that.
Layout best_fit(std::span<const Request> requests, const Order& order, int64_t ceiling) {
  Layout layout{std::vector<int64_t>(requests.size())};
  Placements placed(std::ranges::max(requests, {}, &Request::last).last + 1);
  for (const std::size_t i : order) {
    const Request& request = requests[i];
    const int64_t bytes = round_up(request.bytes, kAlignment);
    int64_t top = 0;
    int64_t offset = kUnplaced;
    int64_t tightest = std::numeric_limits<int64_t>::max();
    for (const Placed& other : placed.around(request.first, request.last)) {
      if (other.last < request.first || request.last < other.first) continue;
      const int64_t gap = other.begin - top;
      if (gap >= bytes && gap < tightest) {
        tightest = gap;
        offset = top;
      }
      top = std::max(top, other.end);
    }
    if (offset == kUnplaced) offset = top == 0 ? 0 : std::max(top, ceiling - bytes);
    placed.add({offset, offset + bytes, request.first, request.last});
    layout.offsets[i] = offset;
    layout.bytes = std::max(layout.bytes, offset + bytes);
  }
  return layout;
}

}  // namespace

std::vector<int64_t> assign_offsets(std::span<const Request> requests) {
  if (requests.empty()) return {};
  const int64_t least = least_bytes(requests);
  const int64_t largest = std::ranges::max(requests, {}, &Request::bytes).bytes;
  const auto by = [&](const auto& priority) { return by_descending(requests, priority); };
  const auto large_by_time = [&](int64_t ratio) {
    return by(
        [=](const Request& r) { return std::tuple(std::min(r.bytes, largest / ratio), -r.first); });
  };
  std::array<std::pair<Order, int64_t>, 5> strategies = {{
      // Largest first is the usual winner.
      {by([](const Request& r) { return std::tuple(r.bytes, r.last - r.first); }), 0},
      // Each prefetched layer overlaps the next. In the order of time, and at either end in turn,
      // such a chain takes no more than its largest pair.
      {large_by_time(4), least},
      {large_by_time(1), least},
      {large_by_time(1), 0},
      // This suits the stack of saved activations, when a few short-lived buffers are larger.
      {by([](const Request& r) { return std::tuple(r.last - r.first, r.bytes); }), 0},
  }};
  // What sticks out above the least possible goes first when a strategy is tried again. An attempt
  // takes quadratic time, so large programs get few.
  constexpr int64_t kEffort = 50'000'000;
  const int64_t attempts = std::clamp<int64_t>(
      kEffort / std::ssize(requests) / std::ssize(requests), std::ssize(strategies), 60);
  Layout best{{}, std::numeric_limits<int64_t>::max()};
  for (int64_t attempt = 0; attempt < attempts && best.bytes > least; ++attempt) {
    auto& [order, ceiling] = strategies[static_cast<std::size_t>(attempt) % strategies.size()];
    Layout layout = best_fit(requests, order, ceiling);
    std::ranges::stable_partition(
        order, [&](std::size_t i) { return layout.offsets[i] + requests[i].bytes > least; });
    if (layout.bytes < best.bytes) best = std::move(layout);
  }
  return std::move(best.offsets);
}

}  // namespace trimtab
