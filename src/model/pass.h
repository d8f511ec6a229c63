#pragma once

#include <map>

#include "model/model.h"
#include "model/rope.h"
#include "ops/kinds/dropout.h"
#include "ops/kinds/host.h"
#include "program/builder.h"

namespace trimtab {

/// A matrix in 4 or 8 bits.
struct PackedMatrix {
  View words;
  PackedLayout layout;
  int64_t rows;
};

/// How layers reach parameters. They name what they use; where it lives, and what has to run to
/// make it present, is for the implementation to know. A view is good until the layer ends, and
/// that of a slice of the vocabulary until another slice is named.
class Weights {
 public:
  virtual ~Weights() = default;
  /// The values to compute with; no view for an empty list.
  virtual View value(const Fused& parameters) = 0;
  /// The matrices as they are stored, if they are packed and the kernels multiply them so.
  virtual std::vector<PackedMatrix> packed(const Fused& parameters) = 0;
  /// As it is stored, packed or not.
  virtual View stored(ParameterId parameter) = 0;
  /// The fp32 buffer that gradients are added to; no view for frozen parameters.
  virtual View gradient(const Fused& parameters) = 0;
};

/// The micro-batch, as the layers see it.
struct Inputs {
  View ids;
  View positions;
  View row_ends;
  View keys;
  View lengths;
  View supervised_index;
  View supervised_keys;
  View labels;
  // Of whole sequences; see sequences.h. Where nothing is shared, they are the rows.
  View sequence_ends = row_ends;
  View sequence_positions = positions;
  View sources = {};
  View places = {};
};

inline bool is_supervised(const View& x) { return x.rows.symbol == Symbol::Supervised; }

/// Emits the feeds of inputs. The copies to a device follow them all, as the host would have to
/// wait for the device before each feed that came later.
class Feeder {
 public:
  explicit Feeder(Builder& builder) : builder_(builder) {}
  View operator()(const char* name, Input input, int64_t capacity);
  /// Those that every micro-batch has.
  Inputs of_tokens(int64_t tokens, int64_t supervised);
  void finish();

 private:
  Builder& builder_;
  std::vector<Op> copies_;
};

/// Of a micro-batch of up to `capacity` tokens.
Inputs feed_inputs(Builder& builder, int64_t capacity, bool of_pairs);
/// These two are for the middle of one, where they wait for the device.
void fetch_result(Builder& builder, const View& value, Result result);
View feed_weights(Builder& builder, Extent rows);

/// A value that later layers read, and the sum of the gradients that they have given it so far.
struct SharedValue {
  View value;
  View gradient;
};

/// What the routers of a micro-batch give to, and take from, all layers together.
struct RoutingSums {
  View loads = {};   ///< The tokens that each expert of each layer has had in this step.
  View chosen = {};  ///< These are as in ops::Balance.
  View scores = {};
  View dscores = {};
};

/// What generation keeps of earlier tokens, and where a micro-batch's belong in it; see cache.h.
struct Cache {
  CacheSize size = {};
  View slots = {};
  View places = {};
  View sources = {};
  View key_ends = {};
  std::map<std::pair<BufferId, int64_t>, View> tables = {};  ///< By the view that fills them.
};

class LongRow;

/// What a layer needs to emit its ops for one micro-batch.
struct Pass {
  Builder& builder;
  Weights& weights;
  const Model& model;
  DType dtype;  ///< Of activations.
  int64_t longest_sequence;
  bool training;
  Inputs inputs;
  SharedValue layer_inputs = {};
  std::map<int, SharedValue> keys_and_values = {};  ///< By AttentionSpec::shared_as.
  std::vector<std::pair<Rope, View>> rope_tables = {};
  RoutingSums routing = {};  ///< Those that are left out are not summed.
  Cache cache = {};
  LongRow* long_row = nullptr;  ///< If the micro-batch is a tile of one.

  [[nodiscard]] bool generates() const { return cache.size.slots > 0; }
  /// Emits it, unless an earlier layer has.
  View rope_table(const Rope& rope);
  /// scale x, in the same place or else in a new buffer. With a scale of 1 it is x itself.
  [[nodiscard]] View scaled(const View& x, float scale, bool in_place) const;
  /// A new buffer, whose rows may be a fixed number.
  [[nodiscard]] View room(std::string name, DType of, Extent rows, int64_t cols) const;
  /// Returns x, all of which then is that value.
  [[nodiscard]] View filled(const View& x, float value = 0) const;
  /// A buffer like x, which is named after it.
  [[nodiscard]] View beside(const View& x, const char* suffix) const {
    return builder.activation_like(builder.program().buffer(x.buffer).name + suffix, x);
  }
  [[nodiscard]] View beside(View x, const char* suffix, Extent rows) const {
    x.rows = rows;
    return beside(x, suffix);
  }

  [[nodiscard]] bool drops(const DropoutAttrs& dropout) const {
    return training && dropout.probability > 0;
  }

  /// The dropout keys of x's tokens, which are all or the supervised ones.
  [[nodiscard]] View keys_of(const View& x) const {
    return is_supervised(x) ? inputs.supervised_keys : inputs.keys;
  }

  /// mask x + addend in a new buffer, or just x if nothing is dropped. As dropout is linear, x may
  /// be a rank's term of a sum, and the backward is the same.
  [[nodiscard]] View dropped(const DropoutAttrs& dropout, const View& x,
                             const View& addend = {}) const {
    if (!drops(dropout)) return x;
    const View out = beside(x, ".dropped");
    builder.emit<ops::Dropout>({.in = x, .keys = keys_of(x), .addend = addend, .out = out},
                               dropout);
    return out;
  }
};

}  // namespace trimtab
