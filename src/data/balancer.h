#pragma once

#include "data/packer.h"
#include "data/row_file.h"

namespace trimtab {

/// The work of a row, in any unit.
struct RowCost {
  double per_token = 1;
  double per_pair = 0;  ///< Of tokens, for attention.
  double per_supervised = 0;

  [[nodiscard]] double of(const RowFile& file, int64_t row) const;
};

/// Assigns a step's rows to the ranks by cost. Each rank works out the same, and keeps its own.
struct LoadBalancer {
  int ranks = 1;
  int64_t capacity = 0;  ///< The tokens of a micro-batch.
  RowCost cost;

  /// A rank's micro-batches, where ranks meet only at the end: their totals are made even.
  [[nodiscard]] std::vector<RowList> assign(const RowFile& file, const RowList& rows,
                                            int rank) const;

  /// The same where they meet in every layer: all get as many micro-batches, empty ones included,
  /// and those that run at the same time are made even.
  [[nodiscard]] std::vector<RowList> assign_in_rounds(const RowFile& file, const RowList& rows,
                                                      int rank) const;
};

}  // namespace trimtab
