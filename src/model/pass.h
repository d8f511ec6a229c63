#pragma once

#include "model/model.h"
#include "program/builder.h"

namespace trimtab {

/// How layers reach parameters. They name what they use; where it lives, and what has to run to
/// make it present, is for the implementation to know. A view is good until the layer ends, and
/// that of a slice of the vocabulary until another slice is named.
class Weights {
 public:
  virtual ~Weights() = default;
  /// The values to compute with; no view for an empty list.
  virtual View value(const Fused& parameters) = 0;
  /// The fp32 buffer that gradients are added to; no view for frozen parameters.
  virtual View gradient(const Fused& parameters) = 0;
};

/// The micro-batch, as the layers see it.
struct Inputs {
  View ids;
  View positions;
  View row_ends;
  View keys;
  View rope_table;  ///< None without RoPE.
  View supervised_index;
  View supervised_keys;
  View labels;
};

/// What a layer needs to emit its ops for one micro-batch.
struct Pass {
  Builder& builder;
  Weights& weights;
  const Model& model;
  DType dtype;  ///< Of activations.
  int64_t longest_row;
  bool training;
  Inputs inputs;
};

}  // namespace trimtab
