#pragma once

#include <functional>
#include <unordered_map>

#include "checkpoint/progress.h"
#include "data/packer.h"
#include "data/row_file.h"
#include "model/preference.h"

namespace trimtab {

/// The host's side of a preference objective, for the rows of one step or evaluation. A rank notes
/// what the head gives for its own rows, and weighs those for the backward.
class RowLosses {
 public:
  /// Sums numbers over the ranks that hold different rows.
  using Sum = std::function<void(std::span<double>)>;

  /// All but `settings` must outlive it. A batch is so many of the rows, in their order.
  RowLosses(const Preference& objective, const ObjectiveSettings& settings, const RowFile& file,
            const RowList& rows, int64_t batch_rows);

  // These three are of a micro-batch, and have a number for each of its supervised tokens.
  void take_values(const RowList& packed, const float* values);
  void take_hits(const RowList& packed, const float* hits);
  /// The slope of the step's loss in each value, times `scale`.
  void write_weights(const RowList& packed, double scale, float* weights) const;

  /// For a row that another rank has noted too. Its KL sequence is a row apart.
  void forget(int64_t row);

  /// Learns what the other ranks have noted so far.
  void share(const Sum& sum);

  // These need that.
  /// Each batch counts once, or else `by_rows`. The loss is among them.
  [[nodiscard]] Means means(bool by_rows) const;
  void write_reference(std::span<double> reference) const;

 private:
  enum Note : std::uint8_t { First, Second, Undiscounted, Hits, kNotes };

  [[nodiscard]] std::size_t place_of(int64_t row) const { return places_.at(row % file_.size()); }
  [[nodiscard]] std::size_t rows_in(std::size_t batch) const {
    return std::min(batch_rows_, rows_.size() - batch * batch_rows_);
  }
  /// Calls body(which sequence, its factor in that one's value) for a row's supervised tokens.
  void for_tokens(int64_t row, const auto& body) const;
  [[nodiscard]] Outcome outcome(std::size_t place, const std::vector<double>& notes) const;

  const Preference& objective_;
  const RowFile& file_;
  const RowList& rows_;
  std::size_t batch_rows_;
  double discount_;  ///< Of the tokens by which one answer is longer than the other.
  bool estimates_kl_;
  std::unordered_map<int64_t, std::size_t> places_;
  std::vector<BatchFacts> batches_;
  std::vector<double> own_;
  std::vector<double> all_;
};

}  // namespace trimtab
