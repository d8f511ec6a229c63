#include <cmath>

#include "model/families/common.h"
#include "model/families/transformer.h"
#include "model/family.h"

namespace trimtab {

Transformer read_gemma(const ConfigReader& config) {
  Transformer t = read_llama_shape(config, "hidden_activation");
  t.first.post_norm = "post_attention_layernorm";
  t.second = {.norm = "pre_feedforward_layernorm", .post_norm = "post_feedforward_layernorm"};
  t.mlp.activation = read_activation(config, "hidden_activation", "gelu_pytorch_tanh");
  t.mlp.bias = false;
  t.model.embedding_scale = static_cast<float>(std::sqrt(t.model.hidden));
  t.model.logit_softcap = read_softcap(config, "final_logit_softcapping");
  return t;
}

namespace {

constexpr const char* kDefaults = R"({"hidden_size": 2304, "intermediate_size": 9216,
  "num_hidden_layers": 26, "num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256,
  "pad_token_id": 0, "tie_word_embeddings": true})";

/// Gemma 2 and 3, in which every `period`-th layer has no window.
Transformer read_older(const ConfigReader& config, int64_t period) {
  Transformer t = read_gemma(config);
  t.model.norm_offset = 1;
  t.attention.scale =
      static_cast<float>(1 / std::sqrt(config.positive("query_pre_attn_scalar", 256)));
  t.set_windows(config, read_window(config), [=](int64_t i) { return (i + 1) % period != 0; });
  if (config.flag("use_bidirectional_attention", false))
    config.reject("use_bidirectional_attention", "attention is always causal");
  return t;
}

Architecture describe_2(const ConfigReader& given) {
  const ConfigReader config = given.over(kDefaults).over(
      R"({"vocab_size": 256000, "final_logit_softcapping": 30, "attn_logit_softcapping": 50})");
  Transformer t = read_older(config, 2);
  t.attention.softcap = read_softcap(config, "attn_logit_softcapping");
  t.attention.rope = read_rope(config, t.attention.head_dim);
  return t.assemble();
}

void reject_unused_cap(const ConfigReader& config, const char* key) {
  if (config.has(key))
    config.reject(key, "Transformers does not apply it in this model; set it to null");
}

Architecture describe_3(const ConfigReader& given) {
  require_text_type(given, "gemma3_text");
  const ConfigReader config = given.over(kDefaults).over(R"({"vocab_size": 262208})");
  reject_unused_cap(config, "attn_logit_softcapping");
  Transformer t = read_older(config, config.size("sliding_window_pattern", limit::kLayers, 6));
  t.attention.names.query_norm = "self_attn.q_norm";
  t.attention.names.key_norm = "self_attn.k_norm";
  const int64_t head_dim = t.attention.head_dim;
  t.attention.rope = read_rope_by_type(config, /*sliding=*/false, head_dim, {.theta = 1e6});
  const Rope local =
      read_rope_by_type(config, /*sliding=*/true, head_dim, {.theta_key = "rope_local_base_freq"});
  return t.assemble([&](Transformer::Layer& layer) {
    if (layer.attention.window > 0) layer.attention.rope = local;
  });
}

Architecture describe_3_with_vision(const ConfigReader& config) {
  reject_unused_cap(config, "final_logit_softcapping");
  return describe_3(config);
}

const RegisteredFamily kGemma2({"gemma2", "Gemma2ForCausalLM", describe_2});
const RegisteredFamily kGemma3Text({"gemma3_text", "Gemma3ForCausalLM", describe_3});
const RegisteredFamily kGemma3({.model_type = "gemma3",
                                .transformers_class = "Gemma3ForConditionalGeneration",
                                .describe = describe_3_with_vision,
                                .multimodal = Multimodal{.tied_head = true,
                                                         .text_comes_first = true}});

}  // namespace
}  // namespace trimtab
