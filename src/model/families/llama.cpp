#include "model/families/common.h"
#include "model/families/transformer.h"
#include "model/family.h"

namespace trimtab {

Transformer read_llama_shape(const ConfigReader& config, const char* activation_key) {
  Transformer t;
  Architecture& a = t.model;
  a.names = {.base = "model.",
             .embedding = "model.embed_tokens",
             .layers = "model.layers",
             .final_norm = "model.norm"};
  t.attention.names = {.query = "self_attn.q_proj",
                       .key = "self_attn.k_proj",
                       .value = "self_attn.v_proj",
                       .out = "self_attn.o_proj"};
  t.mlp.names = {.gate = "mlp.gate_proj", .up = "mlp.up_proj", .down = "mlp.down_proj"};
  a.default_lora_targets = {"q_proj", "v_proj"};

  a.vocabulary = config.size("vocab_size", limit::kTableRows);
  a.hidden = config.size("hidden_size", limit::kHidden);
  t.mlp.intermediate = config.size("intermediate_size", limit::kIntermediate);
  a.layers = config.size("num_hidden_layers", limit::kLayers);
  const int64_t heads = t.attention.heads = config.size("num_attention_heads", limit::kHeads);
  t.attention.kv_heads = read_kv_heads(config, heads, heads);
  t.attention.head_dim = config.size("head_dim", limit::kHeadDim, a.hidden / heads);
  t.attention.qkv_bias = t.attention.out_bias = config.flag("attention_bias", false);
  t.mlp.bias = config.flag("mlp_bias", false);
  a.tied_head = config.flag("tie_word_embeddings", false);
  a.norm_epsilon = static_cast<float>(config.number("rms_norm_eps", 1e-6));
  t.attention.dropout = read_dropout(config, "attention_dropout", 0);
  t.mlp.activation = read_activation(config, activation_key, "silu");
  if (config.has("pad_token_id")) {
    // As in torch.nn.Embedding, a negative id counts from the end.
    const int64_t id = config.integer("pad_token_id", 0);
    a.padding_id = id < 0 ? id + a.vocabulary : id;
  }
  return t;
}

Transformer read_llama(const ConfigReader& config, const RopeDefaults& rope) {
  Transformer t = read_llama_shape(config);
  t.attention.rope = read_rope(config, t.attention.head_dim, rope);
  return t;
}

namespace {

Architecture describe(const ConfigReader& config) { return read_llama(config).assemble(); }

const RegisteredFamily kLlama({"llama", "LlamaForCausalLM", describe});

}  // namespace
}  // namespace trimtab
