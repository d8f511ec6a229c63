#pragma once

#include <algorithm>
#include <string>
#include <vector>

#include "core/dtype.h"

namespace trimtab {

/// A family's names for its modules. Those of a layer follow `layers` and the layer's number.
struct ModuleNames {
  std::string embedding;
  std::string layers;
  std::string attention_norm;
  std::string query;
  std::string key;
  std::string value;
  std::string attention_out;
  std::string mlp_norm;
  std::string gate;
  std::string up;
  std::string down;
  std::string final_norm;
  std::string head;
};

/// A decoder, described. Families differ in this and share all code that uses it.
struct Architecture {
  std::string family;
  ModuleNames names;
  std::vector<std::string> default_lora_targets;  ///< PEFT's for the family.

  int64_t vocabulary = 0;
  int64_t hidden = 0;
  int64_t intermediate = 0;
  int64_t layers = 0;
  int64_t heads = 0;
  int64_t kv_heads = 0;
  int64_t head_dim = 0;
  bool qkv_bias = false;
  bool attention_out_bias = false;
  bool mlp_bias = false;
  bool tied_head = false;
  float norm_epsilon = 0;
  std::vector<float> rope_frequencies;
  /// Transformers gives this token's embedding no gradient from the input side; -1 for none.
  int64_t padding_id = -1;
  float initializer_range = 0;
  DType dtype = DType::F32;  ///< What the config says that its weights are stored as.

  /// Each rank of a tensor group needs as many query heads, and whole key and value heads.
  [[nodiscard]] bool divides_among(int64_t ranks) const {
    return heads % ranks == 0 && (kv_heads % ranks == 0 || ranks % kv_heads == 0) &&
           ranks <= std::min(intermediate, vocabulary);
  }
  /// Where such a group has more ranks than there are key and value heads, neighbours share one.
  [[nodiscard]] int kv_copies(int ranks) const {
    return static_cast<int>(ceil_div(ranks, kv_heads));
  }

  /// The elements of one layer's matrices.
  [[nodiscard]] int64_t layer_weights() const {
    return hidden * (2 * (heads + kv_heads) * head_dim + 3 * intermediate);
  }
};

/// Reads a config.json of Transformers 4 or 5, and refuses what would give other numbers than
/// theirs.
Architecture read_architecture(const std::string& config_text);

}  // namespace trimtab
