#include "model/families/common.h"
#include "model/families/transformer.h"
#include "model/family.h"

namespace trimtab {
namespace {

Architecture describe(const ConfigReader& config) {
  Transformer t;
  Architecture& a = t.model;
  a.names = {.base = "gpt_neox.",
             .embedding = "gpt_neox.embed_in",
             .layers = "gpt_neox.layers",
             .final_norm = "gpt_neox.final_layer_norm",
             .head_in_files = "embed_out"};
  t.attention.names = {.query = "attention.query_key_value", .out = "attention.dense"};
  t.mlp.names = {.up = "mlp.dense_h_to_4h", .down = "mlp.dense_4h_to_h"};
  a.default_lora_targets = {"query_key_value"};

  a.vocabulary = config.size("vocab_size", limit::kTableRows);
  a.hidden = config.size("hidden_size", limit::kHidden);
  t.mlp.intermediate = config.size("intermediate_size", limit::kIntermediate);
  a.layers = config.size("num_hidden_layers", limit::kLayers);
  t.attention.heads = t.attention.kv_heads = config.size("num_attention_heads", limit::kHeads);
  const int64_t head_dim = read_even_heads(config, "hidden_size", a.hidden, t.attention.heads);
  if (config.integer("head_dim", head_dim) != head_dim)
    config.reject("head_dim", "it must be hidden_size over num_attention_heads, or left out");
  t.attention.head_dim = head_dim;

  a.layer_norm = t.mlp.bias = true;
  a.norm_epsilon = static_cast<float>(config.number("layer_norm_eps", 1e-5));
  t.mlp.activation = read_activation(config, "hidden_act", "gelu");
  t.second.parallel = config.flag("use_parallel_residual", true);
  t.attention.qkv_form = QkvForm::ByHead;
  t.attention.qkv_bias = t.attention.out_bias = config.flag("attention_bias", true);
  a.tied_head = config.flag("tie_word_embeddings", false);
  const double theta = config.number("rotary_emb_base", 10000);
  const double share = config.number("rotary_pct", 0.25);
  for (const auto& [key, value] :
       {std::pair{"rope_theta", theta}, {"partial_rotary_factor", share}}) {
    if (config.number(key, value) != value)
      config.reject(key, "it disagrees with rotary_emb_base or rotary_pct, which count here");
  }
  t.attention.rope = read_rope(config, head_dim, {theta, share});
  t.attention.dropout = read_dropout(config, "attention_dropout", 0);
  a.embedding_dropout = a.residual_dropout = read_dropout(config, "hidden_dropout", 0);
  return t.assemble();
}

const RegisteredFamily kGptNeox({"gpt_neox", "GPTNeoXForCausalLM", describe});

}  // namespace
}  // namespace trimtab
