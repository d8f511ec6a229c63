#pragma once

#include <array>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "core/dtype.h"
#include "model/expert_files.h"
#include "model/mixer.h"
#include "model/settings.h"
#include "ops/packed.h"

namespace trimtab {

inline constexpr const char* kScoreModule = "score";
inline constexpr const char* kClassifierSuffix = "ForSequenceClassification";

/// A family's names for its modules outside the layers. What it lacks has no name.
struct ModuleNames {
  std::string base;  ///< The prefix of all but the head, which some files leave out.
  std::string embedding;
  std::string positions;  ///< A learned table, in place of RoPE.
  std::string layers;     ///< A layer's modules follow this and its number.
  std::string final_norm;
  std::string head = "lm_head";
  std::string head_in_files = head;
  std::string base_in_files = {};             ///< If it is not `base`.
  std::vector<std::string> other_bases = {};  ///< That files are also found with.
  /// Within each layer, of a stored number that multiplies its output and does not train.
  std::string layer_scalar = {};

  /// A module's name in the files.
  [[nodiscard]] std::string in_files(const std::string& module) const;
};

/// Adds scale post_norm(mixer(norm(x))) to the residual stream x.
struct SublayerSpec {
  std::string norm;  ///< Its module's name within the layer; empty for none.
  std::shared_ptr<const MixerSpec> mixer;
  bool parallel = false;  ///< Its norm reads what that of the sublayer before it read.
  std::string post_norm = {};
  float scale = 1;
};

using LayerSpec = std::vector<SublayerSpec>;

/// What all of a model's mixtures of experts have in common.
struct ExpertTraits {
  int64_t count = 0;        ///< In a layer; 0 for a dense model.
  bool transposed = false;  ///< Their matrices are stored as [inputs, outputs].
  /// The coefficient of the balancing loss; none if the scores are no probabilities.
  std::optional<float> balance = {};
  ExpertFiles published = {};
  /// PEFT takes the router's name and those of the published projections for the fused tensors.
  bool named_as_modules = false;
};

/// A decoder, described. Families differ in this and share all code that uses it.
struct Architecture {
  std::string family;
  std::string transformers_class;
  ModuleNames names;
  std::vector<std::string> default_lora_targets;  ///< PEFT's for the family.

  int64_t vocabulary = 0;
  int64_t positions = 0;  ///< Of the learned table.
  int64_t hidden = 0;
  int64_t layers = 0;
  std::vector<LayerSpec> layer_specs;  ///< One for each.
  ExpertTraits experts;
  // For messages only: the mixers have their own.
  int64_t heads = 0;
  int64_t kv_heads = 0;

  bool layer_norm = false;  ///< With a bias, in place of RMSNorm.
  float norm_epsilon = 0;
  float norm_offset = 0;    ///< Is added to the norms' weights.
  bool transposed = false;  ///< A layer's matrices are stored as [inputs, outputs].
  bool tied_head = false;
  /// It has a reward model's score head in place of one for words, which then counts as tied.
  bool scores = false;
  float embedding_scale = 1;
  bool scales_noise =
      false;  ///< That scale comes after the embedding module, and so after NEFTune.
  float logit_scale = 1;
  float logit_softcap = 0;
  /// If not 0, each layer has an embedding of its own, of so many channels. See layer_inputs.h.
  int64_t layer_input_width = 0;
  /// Transformers gives this token's embedding no gradient from the input side; -1 for none.
  int64_t padding_id = -1;

  // The probabilities of dropout, in training.
  float embedding_dropout = 0;
  float residual_dropout = 0;  ///< Of what a mixer adds to the residual stream.

  float initializer_range = 0;
  DType dtype = DType::F32;  ///< What the config says that its weights are stored as.
  Quantisation quantisation = Quantisation::None;  ///< Of the files.
  /// Of the layers' matrices in files that are not bitsandbytes'. MXFP4 is of the experts alone.
  std::optional<PackedFormat> stored_format;
  std::array<int64_t, 2> scale_block{};  ///< FP8's rows and columns with one scale; 0 for all.
  std::vector<std::string> unquantised;  ///< Names of modules that they leave out.
  /// It is the text model inside a larger one, by whose names its modules go.
  bool multimodal = false;
  /// Stored tensors that have one of these in their name take no part, and are saved as they came.
  std::vector<std::string> unchanged;

  [[nodiscard]] bool leaves_unchanged(const std::string& tensor) const;

  /// Whether a tensor group of that many can cut every mixer and table.
  [[nodiscard]] bool divides_among(int64_t ranks) const;
  /// Where such a group has more ranks than there are key and value heads, neighbours share one.
  [[nodiscard]] int kv_copies(int ranks) const;

  /// As in MixerSpec.
  [[nodiscard]] int64_t causal_up_to() const;

  /// Of all layers together.
  [[nodiscard]] MixerCost cost() const;
  /// The elements of the largest layer's matrices.
  [[nodiscard]] int64_t layer_weights() const;
};

/// Reads a config.json of Transformers 4 or 5, and refuses what would give other numbers than
/// theirs.
Architecture read_architecture(const std::string& config_text);

}  // namespace trimtab
