#pragma once

#include "data/packer.h"
#include "data/row_file.h"

namespace trimtab {

/// Says which rows each step trains. The answer depends on the settings and the step alone.
class Sampler {
 public:
  /// Takes all its memory here. `rows` must outlive it.
  Sampler(const RowFile& rows, const RunSettings& settings);

  [[nodiscard]] const RowFile& rows() const { return rows_; }

  /// The last step of an epoch takes what is left.
  [[nodiscard]] int64_t steps_per_epoch() const {
    return ceil_div(std::ssize(order_), batch_size_);
  }
  /// `step` counts from 0, across epochs.
  RowList rows_of(int64_t step);

 private:
  void order_epoch(int64_t epoch);

  const RowFile& rows_;
  std::uint64_t seed_;
  bool shuffle_;
  int64_t batch_size_;
  std::vector<RowList> bins_;  ///< With packing, what a batch counts instead of rows.
  std::vector<int64_t> order_;
  int64_t ordered_epoch_ = -1;
};

}  // namespace trimtab
