#pragma once

#include "ops/op.h"

namespace trimtab {

/// What a micro-batch holds.
struct Contents {
  int64_t tokens = 0;
  int64_t supervised = 0;
  int64_t rows = 0;
  int64_t pairs = 0;  ///< Of a token and one at or before it in its row.
  int64_t sequence_tokens = tokens;
  int64_t keys = 0;  ///< Of a long row, up to the end of its tile.
};

/// Those contents, in a tensor group whose ranks have a share of the tokens each.
struct Batch : Contents {
  int tensor_ranks = 1;

  [[nodiscard]] double rows_of(const View& view) const;
};

/// What the aten set does on a GPU where the cuda set has one kernel: so many calls, as counted in
/// src/kernels/aten, on each block of a matrix.
struct AtenPasses {
  int calls = 0;
  View over;
};

/// What an op has to do, whatever kernel does it.
struct Work {
  double flops = 0;  ///< Of matrix products; a multiplication and an addition count as two.
  double bytes = 0;  ///< Of its operands, once for reading and once for writing.
};

/// The bytes of a view in such a micro-batch. `tensor_ranks` have a share of the tokens each.
double bytes_of(const View& view, const Contents& contents, int tensor_ranks);

Work work_of(const Op& op, const Contents& contents, int tensor_ranks);

}  // namespace trimtab
