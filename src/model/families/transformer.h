#pragma once

#include "model/architecture.h"
#include "model/config_reader.h"
#include "model/mixers/attention.h"
#include "model/mixers/mlp.h"

namespace trimtab {

/// The parts of a decoder whose layers are attention and then an MLP.
struct Transformer {
  /// What a family may change in each layer by itself.
  struct Layer {
    int64_t index;
    AttentionSpec attention;
    MlpSpec mlp;
    LayerSpec sublayers;  ///< Those two go into the first two, unless they have been given others.
  };

  Architecture model;  ///< Without its layers' specs and its heads.
  SublayerSpec first = {"input_layernorm"};
  AttentionSpec attention;
  std::vector<int64_t> windows;  ///< By layer, in place of attention's own; empty for none.
  SublayerSpec second = {"post_attention_layernorm"};
  MlpSpec mlp;

  /// Gives the window to the layers of the type sliding_attention; see `read_layer_types`.
  void set_windows(const ConfigReader& config, int64_t window,
                   const std::function<bool(int64_t)>& slides_by_default);

  [[nodiscard]] Architecture assemble(const std::function<void(Layer&)>& change = {}) const;
};

// The families that others start from. The first has no RoPE yet.
Transformer read_llama_shape(const ConfigReader& config, const char* activation_key = "hidden_act");
Transformer read_llama(const ConfigReader& config, const RopeDefaults& rope = {});
Transformer read_qwen2(const ConfigReader& config);
Transformer read_qwen3(const ConfigReader& config);
Transformer read_mistral(const ConfigReader& config, const RopeDefaults& rope = {});
/// `config` has the family's defaults.
Transformer read_gemma(const ConfigReader& config);

}  // namespace trimtab
