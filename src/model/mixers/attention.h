#pragma once

#include <array>

#include "model/mixer.h"
#include "model/rope.h"

namespace trimtab {

/// How the outputs for queries, keys and values are stored.
enum class QkvForm : std::uint8_t {
  Separate,  ///< In three modules.
  InTurn,    ///< In one: all queries, all keys, all values.
  ByHead,    ///< In one: each head's query, key and value.
};

/// What a layer has to do with keys and values that several use.
enum class Sharing : std::uint8_t { None, Gives, Takes };

/// Causal attention with grouped queries. A tensor group cuts it by heads.
struct AttentionSpec final : MixerSpec {
  /// What a family lacks has no name.
  struct Names {
    std::string query;  ///< Or the one module for all three.
    std::string key;
    std::string value;  ///< A separate key without one serves as the value too, before its norm.
    std::string query_norm;  ///< Of each head, before RoPE.
    std::string key_norm;
    std::string out;
    std::string sinks = {};  ///< The module that has those of ops::Sinks.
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
  float scale = 0;     ///< This and the next are as in AttentionAttrs.
  float softcap = 0;
  Rope rope;  ///< With no frequencies for none. Its growth is the queries' alone.
  /// The query module gives each head a gate after its query, whose sigmoid multiplies the result.
  bool gated = false;
  bool norms_all_heads = false;  ///< The norms of queries and keys take all heads as one.
  bool norms_values = false;     ///< By head, with no weight.
  Sharing sharing = Sharing::None;
  int shared_as = 0;  ///< The same in the layer that gives and in those that take.

  /// The channels that it projects to for queries, keys and values.
  [[nodiscard]] std::array<int64_t, 3> projected() const;

  std::unique_ptr<Mixer> build(ModuleBuilder& modules, const std::string& prefix) const override;
  [[nodiscard]] bool divides_among(int64_t tensor_ranks) const override;
  [[nodiscard]] int kv_copies(int tensor_ranks) const override;
  [[nodiscard]] int64_t causal_up_to() const override {
    return rope.long_frequencies.empty() ? INT64_MAX : rope.context;
  }
  [[nodiscard]] MixerCost cost(int64_t hidden) const override;
  [[nodiscard]] std::string summary() const override;
};

}  // namespace trimtab
