#pragma once

#include "model/architecture.h"
#include "model/config_reader.h"
#include "model/mixers/attention.h"
#include "model/mixers/mlp.h"

namespace trimtab {

/// The parts of a decoder whose every layer is attention and then an MLP.
struct Transformer {
  Architecture model;  ///< Without its layers' specs and its heads.
  std::string attention_norm = "input_layernorm";
  AttentionSpec attention;
  std::vector<int64_t> windows;  ///< By layer, in place of attention's own; empty for none.
  std::string mlp_norm = "post_attention_layernorm";
  MlpSpec mlp;
  bool parallel_residual = false;  ///< The MLP reads the layer's input, as attention does.

  [[nodiscard]] Architecture assemble() const;
};

// The families that others start from.
Transformer read_llama(const ConfigReader& config);
Transformer read_qwen2(const ConfigReader& config);

}  // namespace trimtab
