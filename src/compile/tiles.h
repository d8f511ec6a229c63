#pragma once

// The segments that take a long row through the model: each is for one tile in one layer, so their
// number does not grow with the row. train/long_rows.cpp runs them.
//
// The residual stream between two layers lies in a table, on the device or offloaded, with a row
// for each tile. While a segment works on its tile, the next comes in and the last one's result
// goes out.

#include <optional>

#include "model/objective.h"
#include "model/tile_shape.h"

namespace trimtab {

class Builder;
struct Job;
class WeightSchedule;

/// The index of each in the program.
struct TileSegments {
  struct Layer {
    std::size_t forward = 0;
    std::optional<std::size_t> refill;  ///< Fills the tables for the backward, if there are any.
    std::size_t backward = 0;           ///< Computes the forward again first.
  };

  TileShape shape;  ///< With no rounds, the job has no long rows.
  bool training = false;
  std::size_t begin = 0;  ///< Clears what starts a row as zeros.
  std::size_t move = 0;   ///< Only brings tiles in and out.
  std::size_t embedding = 0;
  std::vector<Layer> layers;
  std::optional<std::size_t> balance;  ///< Of a sequence, once it has passed all routers.
  std::optional<std::size_t> values;   ///< Fetches what a preference objective weighs.
  std::optional<std::size_t> head;
  std::size_t embedding_backward = 0;

  /// Those that run once for each tile.
  [[nodiscard]] std::vector<std::size_t> of_each_tile() const;
  /// The rank's tiles of a row, at most.
  [[nodiscard]] int64_t tiles() const { return shape.rounds * shape.sequences; }
  /// The row in that table of a layer's input. The head's input gives way to its gradient, which
  /// stays there through all layers. Evaluation keeps just the latest.
  [[nodiscard]] int64_t slot(std::size_t layer, int64_t tile) const {
    return 1 + (training ? static_cast<int64_t>(layer) : 0) * tiles() + tile;
  }
  /// For what is neither needed nor there.
  static constexpr int64_t kSpareSlot = 0;
};

/// Where a step's sums go. Evaluation has only the first.
struct TileSums {
  LossSums loss;
  View balance = {};
  View loads = {};
};

/// Into the current phase.
TileSegments emit_tiles(Builder& builder, WeightSchedule& weights, const Job& job, bool training,
                        const TileSums& sums);

}  // namespace trimtab
