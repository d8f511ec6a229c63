#pragma once

#include <algorithm>

#include "ops/view.h"

namespace trimtab {

/// Whether it is the data axis or a part of that, so that its ranks have different tokens.
inline bool crosses_rows(Axis axis) {
  return axis == Axis::Data || axis == Axis::Expert || axis == Axis::ExpertData ||
         axis == Axis::Context;
}

/// A job's ranks along named axes: how many lie along each, and which of those a rank is.
///
/// The ranks along an axis are a stride apart. A node is a run of consecutive ranks, which the
/// tensor axis does not leave.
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
      case Axis::Expert:
        return expert_ranks;
      case Axis::ExpertData:
        return ranks / expert_parts();
      case Axis::Context:
        return context_ranks;
      case Axis::World:
        break;
    }
    return ranks;
  }

  [[nodiscard]] int stride(Axis axis) const {
    if (axis == Axis::ExpertData) return expert_parts();
    return axis == Axis::Data || axis == Axis::Expert || axis == Axis::Context ? tensor_ranks : 1;
  }
  /// A layer's experts are cut over the tensor and the expert axis. A rank has part rank % this.
  [[nodiscard]] int expert_parts() const { return tensor_ranks * expert_ranks; }
  /// That along which state is sharded and gradients are summed.
  [[nodiscard]] Axis data_axis(bool of_experts) const {
    return of_experts && expert_ranks > 1 ? Axis::ExpertData : Axis::Data;
  }
  [[nodiscard]] int index(Axis axis, int rank) const { return rank / stride(axis) % size(axis); }

  /// Those of the ranks along an axis that share a node.
  [[nodiscard]] int size_in_node(Axis axis) const {
    return std::clamp(ranks_per_node / stride(axis), 1, size(axis));
  }
  [[nodiscard]] bool leaves_node(Axis axis) const { return size_in_node(axis) < size(axis); }
  [[nodiscard]] int nodes() const { return ranks / ranks_per_node; }
  [[nodiscard]] int node_of(int rank) const { return rank / ranks_per_node; }
};

}  // namespace trimtab
