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

  a.vocabulary = config.size("vocab_size", limit::kTableRows);
  a.hidden = config.size("hidden_size", limit::kHidden);
  a.intermediate = config.size("intermediate_size", limit::kIntermediate);
  a.layers = config.size("num_hidden_layers", limit::kLayers);
  a.heads = config.size("num_attention_heads", limit::kHeads);
  a.kv_heads = read_kv_heads(config, a.heads, a.heads);
  a.head_dim = config.size("head_dim", limit::kHeadDim, a.hidden / a.heads);
  a.qkv_bias = a.attention_out_bias = config.flag("attention_bias", false);
  a.mlp_bias = config.flag("mlp_bias", false);
  a.tied_head = config.flag("tie_word_embeddings", false);
  a.norm_epsilon = static_cast<float>(config.number("rms_norm_eps", 1e-6));
  a.attention_dropout = read_dropout(config, "attention_dropout", 0);

  if (const std::string activation = config.text("hidden_act", "silu");
      activation != "silu" && activation != "swish") {
    config.reject("hidden_act", "only \"silu\" is supported");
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
