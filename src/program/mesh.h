#pragma once

#include <algorithm>

#include "ops/view.h"

namespace trimtab {

/// A job's ranks along named axes: how many lie along each, and which of those a rank is.
///
/// The ranks along an axis are a stride apart. A node is a run of consecutive ranks, and only the
/// data axis and the world leave one.
struct DeviceMesh : Mesh {
  int kv_copies = 1;  ///< The size of the key-value axis, which follows from the model's heads.

  [[nodiscard]] int size(Axis axis) const {
    switch (axis) {
      case Axis::Data:
        return ranks / tensor_ranks;
      case Axis::Tensor:
        return tensor_ranks;
      case Axis::KeyValue:
        return kv_copies;
      case Axis::World:
        break;
    }
    return ranks;
  }

  [[nodiscard]] int stride(Axis axis) const { return axis == Axis::Data ? tensor_ranks : 1; }
  [[nodiscard]] int index(Axis axis, int rank) const { return rank / stride(axis) % size(axis); }

  /// Those of the ranks along an axis that share a node.
  [[nodiscard]] int size_in_node(Axis axis) const {
    return std::min(size(axis), ranks_per_node / stride(axis));
  }
  [[nodiscard]] bool leaves_node(Axis axis) const { return size_in_node(axis) < size(axis); }
  [[nodiscard]] int nodes() const { return ranks / ranks_per_node; }
  [[nodiscard]] int node_of(int rank) const { return rank / ranks_per_node; }
};

}  // namespace trimtab
