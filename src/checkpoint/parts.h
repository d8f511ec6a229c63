#pragma once

// Which elements of which logical tensors the operand of a load or store is, on one rank.

#include <vector>

#include "checkpoint/range.h"
#include "model/model.h"
#include "program/mesh.h"

namespace trimtab {

/// A range of one tensor that a rank holds, or of the words that its box is packed into.
struct Slab {
  const Parameter* parameter;
  Range range;
  /// The same elements in the rank's box of the tensor, whose rows may end in padding.
  Range in_box;
  int64_t box_offset;  ///< Where that box starts in the operand, perhaps before its start.

  /// Calls `body` with each slab of at most `limit` elements that this one is made of.
  template <class Body>
  void for_pieces(int64_t limit, const Body& body) const {
    for (int64_t done = 0; done < range.count; done += limit) {
      Slab piece = *this;
      piece.range.first += done;
      piece.in_box.first += done;
      piece.range.count = piece.in_box.count = std::min(limit, range.count - done);
      body(piece);
    }
  }
};

/// Which of the parts that its tensor is cut into the rank holds.
int box_of(const Parameter& parameter, const DeviceMesh& mesh, int rank);

/// In order, and without any padding. Of ranks that hold the same part, only the first has any to
/// store.
std::vector<Slab> slabs_of(const Op& op, const Model& model, const DeviceMesh& mesh, int rank);

}  // namespace trimtab
