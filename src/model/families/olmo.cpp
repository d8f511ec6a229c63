#include "model/families/common.h"
#include "model/families/transformer.h"
#include "model/family.h"

namespace trimtab {
namespace {

Transformer read_olmo(const ConfigReader& config) {
  Transformer t = read_llama_shape(config.over(R"({"rms_norm_eps": 1e-5, "pad_token_id": 1})"));
  t.first = {.post_norm = "post_attention_layernorm"};
  t.second = {.post_norm = "post_feedforward_layernorm"};
  t.attention.names.query_norm = "self_attn.q_norm";
  t.attention.names.key_norm = "self_attn.k_norm";
  t.attention.norms_all_heads = true;
  t.mlp.bias = false;
  return t;
}

Architecture describe_2(const ConfigReader& config) {
  Transformer t = read_olmo(config);
  t.attention.rope = read_rope(config, t.attention.head_dim);
  return t.assemble();
}

Architecture describe_3(const ConfigReader& config) {
  constexpr double kTheta = 500000;
  Transformer t = read_olmo(config);
  t.set_windows(config, read_window(config), [](int64_t i) { return (i + 1) % 4 != 0; });
  const int64_t head_dim = t.attention.head_dim;
  t.attention.rope = read_rope_by_type(config, /*sliding=*/false, head_dim, {kTheta});
  // In Transformers, the config's own rope_theta does not reach these layers.
  const Rope local =
      read_rope_by_type(config, /*sliding=*/true, head_dim, {.theta = kTheta, .theta_key = ""});
  return t.assemble([&](Transformer::Layer& layer) {
    if (layer.attention.window > 0) layer.attention.rope = local;
  });
}

const RegisteredFamily kOlmo2({"olmo2", "Olmo2ForCausalLM", describe_2});
const RegisteredFamily kOlmo3({"olmo3", "Olmo3ForCausalLM", describe_3});

}  // namespace
}  // namespace trimtab
