#include <tuple>

#include "core/text.h"
#include "model/families/common.h"
#include "model/families/transformer.h"
#include "model/family.h"

namespace trimtab {
namespace {

Architecture describe(const ConfigReader& config) {
  Transformer t{.first = {"ln_1"}, .second = {"ln_2"}};
  Architecture& a = t.model;
  a.names = {.base = "transformer.",
             .embedding = "transformer.wte",
             .positions = "transformer.wpe",
             .layers = "transformer.h",
             .final_norm = "transformer.ln_f"};
  t.attention.names = {.query = "attn.c_attn", .out = "attn.c_proj"};
  t.mlp.names = {.up = "mlp.c_fc", .down = "mlp.c_proj"};
  a.default_lora_targets = {"c_attn"};

  a.vocabulary = config.size("vocab_size", limit::kTableRows);
  a.positions = config.size("n_positions", limit::kTableRows, 1024);
  a.hidden = config.size("n_embd", limit::kHidden);
  t.mlp.intermediate = config.size("n_inner", limit::kIntermediate, 4 * a.hidden);
  a.layers = config.size("n_layer", limit::kLayers);
  const int64_t heads = config.size("n_head", limit::kHeads);
  t.attention.heads = t.attention.kv_heads = heads;
  t.attention.head_dim = read_even_heads(config, "n_embd", a.hidden, heads);
  for (const auto& [alias, key, value] : {std::tuple{"hidden_size", "n_embd", a.hidden},
                                          {"max_position_embeddings", "n_positions", a.positions},
                                          {"num_attention_heads", "n_head", heads},
                                          {"num_hidden_layers", "n_layer", a.layers}}) {
    if (config.integer(alias, value) != value)
      config.reject(alias, cat("it is another name for ", key, ", which is ", value));
  }

  a.layer_norm = a.transposed = t.attention.qkv_bias = t.attention.out_bias = t.mlp.bias = true;
  a.norm_epsilon = static_cast<float>(config.number("layer_norm_epsilon", 1e-5));
  t.mlp.activation = read_activation(config, "activation_function", "gelu_new");
  t.attention.qkv_form = QkvForm::InTurn;
  a.tied_head = config.flag("tie_word_embeddings", true);
  a.embedding_dropout = read_dropout(config, "embd_pdrop", 0.1);
  t.attention.dropout = read_dropout(config, "attn_pdrop", 0.1);
  a.residual_dropout = read_dropout(config, "resid_pdrop", 0.1);

  if (!config.flag("scale_attn_weights", true))
    config.reject("scale_attn_weights", "only true is supported");
  for (const char* key : {"scale_attn_by_inverse_layer_idx", "add_cross_attention"}) {
    if (config.flag(key, false)) config.reject(key, "only false is supported");
  }
  return t.assemble();
}

const RegisteredFamily kGpt2({"gpt2", "GPT2LMHeadModel", describe, "n_layer"});

}  // namespace
}  // namespace trimtab
