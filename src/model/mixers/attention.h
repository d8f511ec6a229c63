#pragma once

#include "model/mixer.h"

namespace trimtab {

/// How the outputs for queries, keys and values are stored.
enum class QkvForm : std::uint8_t {
  Separate,  ///< In three modules.
  InTurn,    ///< In one: all queries, all keys, all values.
  ByHead,    ///< In one: each head's query, key and value.
};

/// Causal attention with grouped queries, and the model's RoPE if it has any. A tensor group cuts
/// it by heads.
struct AttentionSpec final : MixerSpec {
  /// What a family lacks has no name.
  struct Names {
    std::string query;  ///< Or the one module for all three.
    std::string key;
    std::string value;
    std::string query_norm;  ///< Of each head, before RoPE.
    std::string key_norm;
    std::string out;
  };

  Names names;
  int64_t heads = 0;
  int64_t kv_heads = 0;
  int64_t head_dim = 0;
  QkvForm qkv_form = QkvForm::Separate;
  bool qkv_bias = false;
  bool out_bias = false;
  int64_t window = 0;  ///< If positive, a query sees only this many keys, its own included.
  float dropout = 0;   ///< Of the weights, after the softmax.

  std::unique_ptr<Mixer> build(ModuleBuilder& modules, const std::string& prefix) const override;
  [[nodiscard]] bool divides_among(int64_t tensor_ranks) const override;
  [[nodiscard]] int kv_copies(int tensor_ranks) const override;
  [[nodiscard]] MixerCost cost(int64_t hidden) const override;
  [[nodiscard]] std::string summary() const override;
};

}  // namespace trimtab
