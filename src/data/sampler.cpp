#include "data/sampler.h"

#include <algorithm>
#include <numeric>

#include "core/random.h"

namespace trimtab {
namespace {

/// As in TRL, rows are binned a thousand at a time, which gives the same number of steps.
std::vector<RowList> bins_of(const RowFile& rows, int64_t bin_tokens) {
  constexpr int64_t kWindow = 1000;
  std::vector<RowList> bins;
  for (int64_t first = 0; first < rows.size(); first += kWindow) {
    std::vector<int64_t> lengths;
    for (int64_t row = first; row < std::min(first + kWindow, rows.size()); ++row)
      lengths.push_back(rows.length(row));
    for (RowList& bin : pack(lengths, bin_tokens)) {
      for (int64_t& row : bin) row += first;
      bins.push_back(std::move(bin));
    }
  }
  return bins;
}

}  // namespace

Sampler::Sampler(const RowFile& rows, const RunSettings& settings)
    : rows_(rows),
      seed_(settings.seed),
      shuffle_(settings.shuffle),
      batch_size_(settings.batch_size) {
  if (settings.bin_tokens > 0) bins_ = bins_of(rows, settings.bin_tokens);
  order_.resize(bins_.empty() ? static_cast<std::size_t>(rows.size()) : bins_.size());
}

void Sampler::order_epoch(int64_t epoch) {
  ordered_epoch_ = epoch;
  std::iota(order_.begin(), order_.end(), 0);
  if (!shuffle_) return;
  // std::shuffle differs between standard libraries; this Fisher-Yates is the same everywhere.
  const RandomKey key = RandomKey(seed_, RandomUse::Shuffle).with(epoch);
  for (std::size_t i = order_.size(); i > 1; --i) {
    std::swap(order_[i - 1], order_[key.with(static_cast<int64_t>(i)).bits() % i]);
  }
}

RowList Sampler::rows_of(int64_t step) {
  if (const int64_t epoch = step / steps_per_epoch(); epoch != ordered_epoch_) order_epoch(epoch);
  const int64_t first = step % steps_per_epoch() * batch_size_;
  RowList items(order_.begin() + first,
                order_.begin() + std::min(first + batch_size_, std::ssize(order_)));
  if (bins_.empty()) return items;
  RowList rows;
  for (const int64_t item : items) {
    const RowList& bin = bins_[static_cast<std::size_t>(item)];
    rows.insert(rows.end(), bin.begin(), bin.end());
  }
  return rows;
}

}  // namespace trimtab
