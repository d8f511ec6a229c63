#include "core/text.h"
#include "model/families/families.h"
#include "model/rope.h"

namespace trimtab {

Architecture describe_llama(const ConfigReader& config) {
  Architecture a;
  a.names = {.base = "model.",
             .embedding = "model.embed_tokens",
             .layers = "model.layers",
             .attention_norm = "input_layernorm",
             .query = "self_attn.q_proj",
             .key = "self_attn.k_proj",
             .value = "self_attn.v_proj",
             .attention_out = "self_attn.o_proj",
             .mlp_norm = "post_attention_layernorm",
             .gate = "mlp.gate_proj",
             .up = "mlp.up_proj",
             .down = "mlp.down_proj",
             .final_norm = "model.norm"};
  a.default_lora_targets = {"q_proj", "v_proj"};

  a.vocabulary = config.size("vocab_size");
  a.hidden = config.size("hidden_size");
  a.intermediate = config.size("intermediate_size");
  a.layers = read_layers(config, "num_hidden_layers");
  a.heads = config.size("num_attention_heads");
  a.kv_heads = config.size("num_key_value_heads", a.heads);
  a.head_dim = config.size("head_dim", a.hidden / a.heads);
  a.qkv_bias = a.attention_out_bias = config.flag("attention_bias", false);
  a.mlp_bias = config.flag("mlp_bias", false);
  a.tied_head = config.flag("tie_word_embeddings", false);
  a.norm_epsilon = static_cast<float>(config.number("rms_norm_eps", 1e-6));

  if (a.heads % a.kv_heads != 0) {
    config.reject("num_key_value_heads", cat("it must divide the ", a.heads, " attention heads"));
  }
  if (const std::string activation = config.text("hidden_act", "silu");
      activation != "silu" && activation != "swish") {
    config.reject("hidden_act", "only \"silu\" is supported");
  }
  if (config.number("attention_dropout", 0) != 0) {
    config.reject("attention_dropout", "attention dropout is not supported; set it to 0");
  }
  if (config.has("pad_token_id")) {
    // As in torch.nn.Embedding, a negative id counts from the end.
    const int64_t id = config.integer("pad_token_id", 0);
    a.padding_id = id < 0 ? id + a.vocabulary : id;
  }
  a.rope = read_rope(config, a.head_dim);
  return a;
}

}  // namespace trimtab
