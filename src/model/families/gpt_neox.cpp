#include "model/families/families.h"
#include "model/rope.h"

namespace trimtab {

Architecture describe_gpt_neox(const ConfigReader& config) {
  Architecture a;
  a.names = {.base = "gpt_neox.",
             .embedding = "gpt_neox.embed_in",
             .layers = "gpt_neox.layers",
             .attention_norm = "input_layernorm",
             .query = "attention.query_key_value",
             .attention_out = "attention.dense",
             .mlp_norm = "post_attention_layernorm",
             .up = "mlp.dense_h_to_4h",
             .down = "mlp.dense_4h_to_h",
             .final_norm = "gpt_neox.final_layer_norm",
             .head_in_files = "embed_out"};
  a.default_lora_targets = {"query_key_value"};

  a.vocabulary = config.size("vocab_size", limit::kTableRows);
  a.hidden = config.size("hidden_size", limit::kHidden);
  a.intermediate = config.size("intermediate_size", limit::kIntermediate);
  a.layers = config.size("num_hidden_layers", limit::kLayers);
  a.heads = a.kv_heads = config.size("num_attention_heads", limit::kHeads);
  a.head_dim = read_even_heads(config, "hidden_size", a);
  if (config.integer("head_dim", a.head_dim) != a.head_dim)
    config.reject("head_dim", "it must be hidden_size over num_attention_heads, or left out");

  a.layer_norm = a.mlp_bias = true;
  a.norm_epsilon = static_cast<float>(config.number("layer_norm_eps", 1e-5));
  a.activation = read_gelu(config, "hidden_act", "gelu");
  a.parallel_residual = config.flag("use_parallel_residual", true);
  a.qkv_form = QkvForm::ByHead;
  a.qkv_bias = a.attention_out_bias = config.flag("attention_bias", true);
  a.tied_head = config.flag("tie_word_embeddings", false);
  const double theta = config.number("rotary_emb_base", 10000);
  const double share = config.number("rotary_pct", 0.25);
  for (const auto& [key, value] :
       {std::pair{"rope_theta", theta}, {"partial_rotary_factor", share}}) {
    if (config.number(key, value) != value)
      config.reject(key, "it disagrees with rotary_emb_base or rotary_pct, which count here");
  }
  a.rope = read_rope(config, a.head_dim, {theta, share});
  a.attention_dropout = read_dropout(config, "attention_dropout", 0);
  a.embedding_dropout = a.residual_dropout = read_dropout(config, "hidden_dropout", 0);
  return a;
}

}  // namespace trimtab
