#pragma once

#include <algorithm>
#include <string>
#include <vector>

#include "core/dtype.h"

namespace trimtab {

/// A family's names for its modules. Those of a layer follow `layers` and the layer's number. What
/// a family lacks has no name.
struct ModuleNames {
  std::string base;  ///< The prefix of all but the head, which some files leave out.
  std::string embedding;
  std::string positions;  ///< A learned table, in place of RoPE.
  std::string layers;
  std::string attention_norm;
  std::string query;  ///< Or the one module for all three.
  std::string key;
  std::string value;
  std::string query_norm;  ///< Of each head, before RoPE.
  std::string key_norm;
  std::string attention_out;
  std::string mlp_norm;
  std::string gate;
  std::string up;
  std::string down;
  std::string final_norm;
  std::string head = "lm_head";
  std::string head_in_files = head;
};

enum class Activation : std::uint8_t { SwiGlu, Gelu, GeluByTanh };

/// How the outputs for queries, keys and values are stored.
enum class QkvForm : std::uint8_t {
  Separate,  ///< In three modules.
  InTurn,    ///< In one: all queries, all keys, all values.
  ByHead,    ///< In one: each head's query, key and value.
};

struct Rope {
  std::vector<float> frequencies;  ///< The angle per position of each pair of channels that turns.
  float scale = 1;
};

/// A decoder, described. Families differ in this and share all code that uses it.
struct Architecture {
  std::string family;
  ModuleNames names;
  std::vector<std::string> default_lora_targets;  ///< PEFT's for the family.

  int64_t vocabulary = 0;
  int64_t positions = 0;  ///< Of the learned table.
  int64_t hidden = 0;
  int64_t intermediate = 0;
  int64_t layers = 0;
  int64_t heads = 0;
  int64_t kv_heads = 0;
  int64_t head_dim = 0;

  bool layer_norm = false;  ///< With a bias, in place of RMSNorm.
  float norm_epsilon = 0;
  Activation activation = Activation::SwiGlu;
  bool parallel_residual = false;  ///< The MLP reads the layer's input, as attention does.
  QkvForm qkv_form = QkvForm::Separate;
  bool transposed = false;  ///< A layer's matrices are stored as [inputs, outputs].
  bool qkv_bias = false;
  bool attention_out_bias = false;
  bool mlp_bias = false;
  bool tied_head = false;
  Rope rope;
  std::vector<int64_t> windows;  ///< By layer, as in AttentionAttrs; empty for none.
  /// Transformers gives this token's embedding no gradient from the input side; -1 for none.
  int64_t padding_id = -1;

  // The probabilities of dropout, in training.
  float embedding_dropout = 0;
  float attention_dropout = 0;  ///< Of the weights, after the softmax.
  float residual_dropout = 0;   ///< Of what attention and the MLP add to the residual stream.

  float initializer_range = 0;
  DType dtype = DType::F32;  ///< What the config says that its weights are stored as.
  Quantisation quantisation = Quantisation::None;  ///< Of the files.
  std::vector<std::string> unquantised;            ///< Names of modules that they leave out.

  /// Each rank of a tensor group needs as many query heads, and whole key and value heads.
  [[nodiscard]] bool divides_among(int64_t ranks) const {
    return heads % ranks == 0 && (kv_heads % ranks == 0 || ranks % kv_heads == 0) &&
           ranks <= std::min(intermediate, vocabulary) && (positions == 0 || ranks <= positions);
  }
  /// Where such a group has more ranks than there are key and value heads, neighbours share one.
  [[nodiscard]] int kv_copies(int ranks) const {
    return static_cast<int>(ceil_div(ranks, kv_heads));
  }

  /// The elements of one layer's matrices.
  [[nodiscard]] int64_t layer_weights() const {
    return hidden *
           (2 * (heads + kv_heads) * head_dim + (names.gate.empty() ? 2 : 3) * intermediate);
  }
};

/// Reads a config.json of Transformers 4 or 5, and refuses what would give other numbers than
/// theirs.
Architecture read_architecture(const std::string& config_text);

}  // namespace trimtab
