#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "model/architecture.h"
#include "model/parameter.h"
#include "ops/kinds/dropout.h"

namespace trimtab {

/// How a model is divided. It changes results by rounding only.
struct Partition {
  int tensor_ranks = 1;
  bool sequence_parallel = false;
  int64_t vocabulary_slices = 1;  ///< Of each rank's words. They differ by one at most.
  int expert_ranks = 1;
  int64_t expert_slices = 1;  ///< Of each projection of a rank's experts, as far as it has so many.

  /// A micro-batch is padded to a multiple of this, so that the ranks' shares of it are equal.
  [[nodiscard]] int token_multiple() const { return sequence_parallel ? tensor_ranks : 1; }
};

/// A term scale B A of a weight: a LoRA adapter on some of a linear layer's outputs, or the trained
/// tokens of an embedding or head, for which A is their rows and B their places.
struct Lora {
  std::string module;
  ParameterId a;
  Fused b;
  int64_t first_output = 0;
  float scale = 1;
  float dropout = 0;
  std::uint32_t first_dropout_channel = 0;
  // With DoRA, each of these has as many parts as b.
  Fused weight = {};
  Fused magnitude = {};
  Fused squares = {};
};

/// Outputs of a linear layer whose weights are stored alike, and so take one matmul.
struct Projection {
  Fused weight;
  Fused bias;  ///< Empty for none.
  int64_t first_output = 0;
  int64_t outputs = 0;
};

/// One or more linear modules that share their input.
struct Linear {
  std::string name;
  std::vector<Projection> projections;
  int64_t outputs = 0;
  std::vector<Lora> loras;
  /// A tensor group has cut its inputs, so that each rank gets a term of the outputs. Otherwise a
  /// tensor group cuts the outputs, and each rank gets a term of the input's gradient.
  bool partial = false;
  DropoutAttrs dropout;  ///< Of the outputs, before a residual is added.
  bool in_fp32 = false;  ///< Its outputs are, whatever the compute dtype.
};

/// One projection of the experts that a rank has of a layer.
struct ExpertLinear {
  std::string name;
  std::vector<ParameterId> slices;  ///< They are used one at a time.
  int64_t inputs = 0;
  int64_t outputs = 0;
  bool transposed = false;  ///< A matrix is held as [inputs, outputs].
  Fused bias;
  /// A is [experts times rank, inputs], and B [outputs, rank, experts], as PEFT has them.
  std::optional<Lora> lora;
};

/// Of the residual stream.
struct Norm {
  ParameterId weight = 0;
  Fused bias;  ///< A LayerNorm has one.
};

/// An RMSNorm of each head by itself.
struct HeadNorm {
  int64_t width = 0;
  float epsilon = 0;
  float offset = 0;  ///< Is added to the weight, or stands for it where there is none.
  Fused weight = {};
  /// Its one head is all of a token's channels, of which each rank of a tensor group has a part.
  bool across_ranks = false;
};

/// As in SublayerSpec.
struct Sublayer {
  std::optional<Norm> norm;
  std::shared_ptr<const Mixer> mixer;
  bool parallel = false;
  std::optional<Norm> post_norm = {};
  float scale = 1;
};

struct DecoderLayer {
  int block = 0;
  std::vector<Sublayer> sublayers;
  Fused scalar;  ///< Empty for none.
};

/// A matrix with a row for each word.
struct WordTable {
  std::vector<ParameterId> slices;  ///< They are used one at a time.
  std::optional<Lora> lora;
};

/// See layer_inputs.h.
struct LayerInputs {
  WordTable table;
  Linear projection;
  HeadNorm norm;
};

/// A model's parameters and how its layers use them. It holds no values.
struct Model {
  Architecture architecture;  ///< Its vocabulary includes added words, and its tie is what holds.
  int64_t stored_vocabulary = 0;
  std::vector<int64_t> trained_tokens;
  Quantisation quantisation = Quantisation::None;
  Partition partition;
  std::vector<Parameter> parameters;
  std::vector<std::string> modules;            ///< All that have parameters.
  std::vector<std::string> linear_modules;     ///< What LoRA can target; the head is the last.
  std::vector<std::string> linear_parameters;  ///< And the tensors: of routers and experts.
  std::vector<Lora> layer_loras;               ///< The adapters of all layers.

  WordTable embedding;
  std::optional<ParameterId> positions;
  float embedding_noise = 0;  ///< NEFTune's alpha.
  DropoutAttrs embedding_dropout;
  std::optional<LayerInputs> layer_inputs;
  std::vector<DecoderLayer> layers;
  int64_t routed_layers = 0;  ///< Those with experts.
  Norm final_norm;
  WordTable head;
  Fused score;  ///< Empty for none.

  /// The first parameter of each tensor that a file can hold, buffers aside.
  [[nodiscard]] std::vector<const Parameter*> tensors() const;

  [[nodiscard]] const Parameter& parameter(ParameterId id) const {
    return parameters[static_cast<std::size_t>(id)];
  }
};

Model build_model(const ModelSettings& settings, const Partition& partition = {});

}  // namespace trimtab
