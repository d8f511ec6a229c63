#include "data/balancer.h"

#include <algorithm>
#include <limits>
#include <set>

#include "core/text.h"
#include "data/micro_batch.h"
#include "trimtab/error.h"

namespace trimtab {
namespace {

struct Bin {
  RowList rows;
  int64_t tokens = 0;
  double cost = 0;
};

/// Takes the costliest row first, and puts each on the cheapest bin that has room for it. There
/// are no bins if a row finds none.
std::vector<Bin> spread(const RowFile& file, RowList rows, const RowCost& cost, int64_t count,
                        int64_t capacity) {
  std::ranges::stable_sort(rows, std::greater{}, [&](int64_t row) { return cost.of(file, row); });
  std::vector<Bin> bins(static_cast<std::size_t>(count));
  std::set<std::pair<double, std::size_t>> by_cost;
  for (std::size_t i = 0; i < bins.size(); ++i) by_cost.emplace(0, i);
  for (const int64_t row : rows) {
    const auto cheapest = std::ranges::find_if(by_cost, [&](const auto& entry) {
      return file.length(row) <= capacity - bins[entry.second].tokens;
    });
    if (cheapest == by_cost.end()) return {};
    auto entry = by_cost.extract(cheapest);
    Bin& bin = bins[entry.value().second];
    bin.rows.push_back(row);
    bin.tokens += file.length(row);
    entry.value().first = bin.cost += cost.of(file, row);
    by_cost.insert(std::move(entry));
  }
  return bins;
}

}  // namespace

double RowCost::of(const RowFile& file, int64_t row) const {
  const auto tokens = static_cast<double>(file.length(row));
  return per_token * tokens + per_pair * tokens * tokens / 2 +
         per_supervised * static_cast<double>(file.supervised(row));
}

std::vector<RowList> LoadBalancer::assign(const RowFile& file, const RowList& rows,
                                          int rank) const {
  if (ranks == 1) return split_into_micro_batches(file, rows, capacity);
  const std::vector<Bin> shares =
      spread(file, rows, cost, ranks, std::numeric_limits<int64_t>::max());
  return split_into_micro_batches(file, shares[static_cast<std::size_t>(rank)].rows, capacity);
}

std::vector<RowList> LoadBalancer::assign_in_rounds(const RowFile& file, const RowList& rows,
                                                    int rank) const {
  int64_t tokens = 0;
  for (const int64_t row : rows) {
    if (file.length(row) > capacity)
      throw InputError(
          cat("a row of ", file.length(row), " tokens exceeds the capacity of ", capacity));
    tokens += file.length(row);
  }
  std::vector<Bin> bins;
  for (int64_t rounds = std::max<int64_t>(1, ceil_div(tokens, ranks * capacity)); bins.empty();
       rounds += 1 + rounds / 16) {
    bins = spread(file, rows, cost, rounds * ranks, capacity);
  }
  std::ranges::stable_sort(bins, std::greater{}, &Bin::cost);
  std::vector<RowList> own;
  for (auto i = static_cast<std::size_t>(rank); i < bins.size();
       i += static_cast<std::size_t>(ranks))
    own.push_back(std::move(bins[i].rows));
  return own;
}

}  // namespace trimtab
