#include "data/packer.h"

#include <algorithm>
#include <map>
#include <numeric>

#include "core/text.h"
#include "trimtab/error.h"

namespace trimtab {

std::vector<RowList> pack(std::span<const std::int64_t> lengths, std::int64_t capacity) {
  std::vector<std::size_t> order(lengths.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, std::greater{}, [&](std::size_t i) { return lengths[i]; });

  std::vector<RowList> bins;
  std::multimap<std::int64_t, std::size_t> bins_by_room;
  for (const std::size_t i : order) {
    if (lengths[i] > capacity) {
      throw InputError(cat("a row of ", lengths[i], " tokens exceeds the capacity of ", capacity));
    }
    auto tightest = bins_by_room.lower_bound(lengths[i]);
    if (tightest == bins_by_room.end()) {
      tightest = bins_by_room.emplace(capacity, bins.size());
      bins.emplace_back();
    }
    auto bin = bins_by_room.extract(tightest);
    bins[bin.mapped()].push_back(static_cast<std::int64_t>(i));
    bin.key() -= lengths[i];
    bins_by_room.insert(std::move(bin));
  }
  return bins;
}

}  // namespace trimtab
