#pragma once

// Which elements of which logical tensors the operand of a load or store is, on one rank.

#include <vector>

#include "kernels/call.h"
#include "model/model.h"

namespace trimtab {

/// Elements that follow each other both in the operand and in one tensor.
struct Run {
  const Parameter* parameter;
  int64_t first;   ///< In the tensor.
  int64_t offset;  ///< In the operand.
  int64_t count;
};

/// In order, and without the padding at the end. Of ranks that hold the same part, only the first
/// has any to store.
std::vector<Run> runs_of(const Op& op, const Model& model, int rank);

/// Calls body(parameter, first, values) for each piece of each run that the staging buffer holds.
/// Returns the rest of the operand.
template <class Body>
Matrix for_staged_pieces(const Call& call, const Model& model, int rank, const Body& body) {
  const Matrix& operand = call.matrices[0];
  int64_t end = 0;
  for (const Run& run : runs_of(call.op, model, rank)) {
    for (int64_t done = 0; done < run.count; done += call.scratch[0].floats) {
      const int64_t count = std::min(call.scratch[0].floats, run.count - done);
      body(*run.parameter, run.first + done, operand.block(0, 1, run.offset + done, count));
    }
    end = run.offset + run.count;
  }
  return operand.block(0, 1, end, operand.cols - end);
}

}  // namespace trimtab
