#include "model/families/families.h"

namespace trimtab {

Architecture describe_gpt2(const ConfigReader& config) {
  Architecture a;
  a.names = {.base = "transformer.",
             .embedding = "transformer.wte",
             .positions = "transformer.wpe",
             .layers = "transformer.h",
             .attention_norm = "ln_1",
             .query = "attn.c_attn",
             .attention_out = "attn.c_proj",
             .mlp_norm = "ln_2",
             .up = "mlp.c_fc",
             .down = "mlp.c_proj",
             .final_norm = "transformer.ln_f"};
  a.default_lora_targets = {"c_attn"};

  a.vocabulary = config.size("vocab_size");
  a.positions = config.size("n_positions", 1024);
  a.hidden = config.size("n_embd");
  a.intermediate = config.size("n_inner", 4 * a.hidden);
  a.layers = read_layers(config, "n_layer");
  a.heads = a.kv_heads = config.size("n_head");
  a.head_dim = read_even_heads(config, "n_embd", a);

  a.layer_norm = a.transposed = a.qkv_bias = a.attention_out_bias = a.mlp_bias = true;
  a.norm_epsilon = static_cast<float>(config.number("layer_norm_epsilon", 1e-5));
  a.activation = read_gelu(config, "activation_function", "gelu_new");
  a.qkv_form = QkvForm::InTurn;
  a.tied_head = config.flag("tie_word_embeddings", true);
  a.dropouts = read_dropouts(config, {"attn_pdrop", "embd_pdrop", "resid_pdrop"}, 0.1);

  if (!config.flag("scale_attn_weights", true))
    config.reject("scale_attn_weights", "only true is supported");
  for (const char* key : {"scale_attn_by_inverse_layer_idx", "add_cross_attention"}) {
    if (config.flag(key, false)) config.reject(key, "only false is supported");
  }
  return a;
}

}  // namespace trimtab
