#include "data/dealer.h"

#include <algorithm>
#include <limits>
#include <set>

#include "core/text.h"
#include "data/micro_batch.h"
#include "trimtab/error.h"

namespace trimtab {
namespace {

struct Pile {
  RowList rows;
  int64_t tokens = 0;
  double cost = 0;
};

/// Takes the costliest row first, and puts each on the cheapest pile that has room for it. There
/// are no piles if a row finds none.
std::vector<Pile> spread(const RowFile& file, RowList rows, const RowCost& cost, int64_t count,
                         int64_t capacity) {
  std::ranges::stable_sort(rows, std::greater{}, [&](int64_t row) { return cost.of(file, row); });
  std::vector<Pile> piles(static_cast<std::size_t>(count));
  std::set<std::pair<double, std::size_t>> by_cost;
  for (std::size_t i = 0; i < piles.size(); ++i) by_cost.emplace(0, i);
  for (const int64_t row : rows) {
    const auto cheapest = std::ranges::find_if(by_cost, [&](const auto& entry) {
      return file.length(row) <= capacity - piles[entry.second].tokens;
    });
    if (cheapest == by_cost.end()) return {};
    auto entry = by_cost.extract(cheapest);
    Pile& pile = piles[entry.value().second];
    pile.rows.push_back(row);
    pile.tokens += file.length(row);
    entry.value().first = pile.cost += cost.of(file, row);
    by_cost.insert(std::move(entry));
  }
  return piles;
}

}  // namespace

double RowCost::of(const RowFile& file, int64_t row) const {
  const auto tokens = static_cast<double>(file.length(row));
  return per_token * tokens + per_pair * tokens * tokens / 2 +
         per_supervised * static_cast<double>(file.supervised(row));
}

std::vector<RowList> Dealer::deal(const RowFile& file, const RowList& rows, int rank) const {
  if (ranks == 1) return split_into_micro_batches(file, rows, capacity);
  const std::vector<Pile> hands =
      spread(file, rows, cost, ranks, std::numeric_limits<int64_t>::max());
  return split_into_micro_batches(file, hands[static_cast<std::size_t>(rank)].rows, capacity);
}

std::vector<RowList> Dealer::deal_in_rounds(const RowFile& file, const RowList& rows,
                                            int rank) const {
  int64_t tokens = 0;
  for (const int64_t row : rows) {
    if (file.length(row) > capacity)
      throw InputError(
          cat("a row of ", file.length(row), " tokens exceeds the capacity of ", capacity));
    tokens += file.length(row);
  }
  std::vector<Pile> piles;
  for (int64_t rounds = std::max<int64_t>(1, ceil_div(tokens, ranks * capacity)); piles.empty();
       rounds += 1 + rounds / 16) {
    piles = spread(file, rows, cost, rounds * ranks, capacity);
  }
  std::ranges::stable_sort(piles, std::greater{}, &Pile::cost);
  std::vector<RowList> hand;
  for (auto i = static_cast<std::size_t>(rank); i < piles.size();
       i += static_cast<std::size_t>(ranks))
    hand.push_back(std::move(piles[i].rows));
  return hand;
}

}  // namespace trimtab
