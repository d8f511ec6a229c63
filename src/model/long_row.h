#pragma once

// A row that is longer than a micro-batch goes through one layer at a time, in tiles. The ranks of
// a context group take neighbouring tiles, which make a round. The forward goes from the first
// round to the last, and the backward the other way.
//
// This is what mixers carry between rounds. Its tables serve one layer after another, so before a
// layer's backward they are filled again. A gradient that is carried ends its sweep as zeros.

#include "model/pass.h"
#include "model/tile_shape.h"
#include "ops/kinds/attention.h"

namespace trimtab {

class LongRow {
 public:
  /// With `offloads`, the keys that have left a window wait on the host.
  LongRow(Builder& builder, const TileShape& shape, bool offloads)
      : builder_(builder), shape_(shape), offloads_(offloads) {}

  /// Emits a segment's feeds. Unless the segment `fills` the tables, it finds them filled.
  void begin(Pass& pass, bool fills);
  [[nodiscard]] const TileShape& shape() const { return shape_; }
  /// Whether the segment has written to a table.
  [[nodiscard]] bool carries() const { return carries_; }
  /// One over the tokens of the sequence times its routed layers, and 0 for padding.
  [[nodiscard]] const View& shares() const { return shares_; }

  /// Made on first use. Those that are `cleared` start each row as zeros.
  View table(const std::string& name, DType dtype, Extent rows, int64_t cols, bool cleared,
             Arena arena = Arena::Device);
  void emit_clearing();

  /// A layer that takes the keys and values that are `shared_as` a number has none of its own.
  void attend(Pass& pass, OperandsOf<ops::Attention> operands, AttentionAttrs attrs, int shared_as);
  void attend_backward(Pass& pass, OperandsOf<ops::AttentionBackward> operands,
                       AttentionAttrs attrs, int shared_as);

  /// The round's x below its halo of so many tokens, whose positions are `extended_positions`.
  View with_halo(Pass& pass, const View& x, int64_t halo);
  /// From the gradient of that to the one of x.
  void with_halo_backward(Pass& pass, const View& dextended, const View& dx);
  [[nodiscard]] const View& extended_positions() const { return extended_positions_; }

  /// A recurrence's state before the round, and its gradient after it.
  View first_state(int64_t size);
  View state_gradient(int64_t size);
  /// Emits what keeps the state after the round, if the segment is to.
  void keep_state(const View& last);

 private:
  struct Keys;
  Keys keys_of(Pass& pass, bool of_gradients, int64_t width, const AttentionAttrs& attrs,
               int shared_as);
  View states(int64_t size);

  Builder& builder_;
  TileShape shape_;
  bool offloads_;
  std::map<std::string, View> tables_;
  std::vector<View> cleared_;
  std::map<int, int64_t> shared_widths_;
  bool fills_ = true;
  bool carries_ = false;
  View shares_;
  View key_ends_;
  View window_ends_;
  View extended_positions_;
};

/// The tiles of the context group, in turn, and the rank's tile of the sum of such rounds.
View gather_tiles(Pass& pass, const View& x);
View sum_tiles(Pass& pass, const View& term);

}  // namespace trimtab
