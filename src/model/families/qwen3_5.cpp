#include "core/text.h"
#include "model/families/common.h"
#include "model/families/expert_config.h"
#include "model/families/transformer.h"
#include "model/family.h"
#include "model/mixers/delta_rule.h"

namespace trimtab {
namespace {

constexpr const char* kDefaults = R"({"vocab_size": 248320, "hidden_size": 4096,
  "intermediate_size": 12288, "num_hidden_layers": 32, "num_attention_heads": 16,
  "num_key_value_heads": 4, "head_dim": 256})";
constexpr const char* kMoeDefaults = R"({"hidden_size": 2048, "num_hidden_layers": 40,
  "num_key_value_heads": 2, "num_experts": 256, "num_experts_per_tok": 8,
  "moe_intermediate_size": 512, "shared_expert_intermediate_size": 512})";

DeltaRuleSpec read_delta_rule(const ConfigReader& config) {
  DeltaRuleSpec rule;
  rule.key_heads = config.size("linear_num_key_heads", limit::kHeads, 16);
  rule.value_heads = config.size("linear_num_value_heads", limit::kHeads, 32);
  rule.key_dim = config.size("linear_key_head_dim", limit::kHeadDim, 128);
  rule.value_dim = config.size("linear_value_head_dim", limit::kHeadDim, 128);
  rule.taps = config.size("linear_conv_kernel_dim", limit::kTaps, 4);
  if (rule.value_heads % rule.key_heads != 0)
    config.reject("linear_num_value_heads",
                  cat("the ", rule.key_heads, " key heads must divide it"));
  for (const char* key : {"hidden_act", "output_gate_type"}) {
    if (read_activation(config, key, "silu") != Activation::Silu)
      config.reject(key, "only \"silu\" is supported");
  }
  return rule;
}

std::shared_ptr<ExpertsSpec> read_with_shared(const ConfigReader& config, Transformer& t) {
  auto experts = std::make_shared<ExpertsSpec>(read_experts(config, t.model, t.mlp.activation));
  MlpSpec& shared = experts->shared.emplace(t.mlp);
  shared.names = mlp_names("mlp.shared_expert");
  shared.names.weigher = "mlp.shared_expert_gate";
  shared.intermediate = config.size("shared_expert_intermediate_size", limit::kIntermediate);
  t.model.experts.published = a_tensor_for_each_expert();
  return experts;
}

Architecture describe_text(const ConfigReader& config, bool with_experts) {
  Transformer t = read_llama(config, {.share = 0.25});
  t.model.names.other_bases = {"model.language_model."};
  t.model.unchanged = {"mtp."};  // predicts several tokens, when generating
  t.model.default_lora_targets.emplace_back("in_proj_qkv");
  t.model.norm_offset = 1;
  t.attention.names.query_norm = "self_attn.q_norm";
  t.attention.names.key_norm = "self_attn.k_norm";
  t.attention.gated = true;
  t.mlp.bias = false;
  if (!config.flag("attn_output_gate", true))
    config.reject("attn_output_gate", "only true is supported");
  if (with_experts) t.second.mixer = read_with_shared(config, t);

  const auto rule = std::make_shared<DeltaRuleSpec>(read_delta_rule(config));
  const auto is_linear =
      read_layer_types(config, t.model.layers, "linear_attention", [&](int64_t i) {
        return (i + 1) % config.size("full_attention_interval", limit::kLayers, 4) != 0;
      });
  return t.assemble([&](Transformer::Layer& layer) {
    if (is_linear[index_of(layer.index)]) layer.sublayers.front().mixer = rule;
  });
}

Architecture describe(const ConfigReader& config) {
  require_text_type(config, "qwen3_5_text");
  return describe_text(config.over(kDefaults), /*with_experts=*/false);
}

Architecture describe_moe(const ConfigReader& config) {
  require_text_type(config, "qwen3_5_moe_text");
  return describe_text(config.over(kMoeDefaults).over(kDefaults), /*with_experts=*/true);
}

const RegisteredFamily kMoeText({"qwen3_5_moe_text", "Qwen3_5MoeForCausalLM", describe_moe});
const RegisteredFamily kMoe({.model_type = "qwen3_5_moe",
                             .transformers_class = "Qwen3_5MoeForConditionalGeneration",
                             .describe = describe_moe,
                             .multimodal = Multimodal{}});
const RegisteredFamily kText({"qwen3_5_text", "Qwen3_5ForCausalLM", describe});
const RegisteredFamily kWithVision({.model_type = "qwen3_5",
                                    .transformers_class = "Qwen3_5ForConditionalGeneration",
                                    .describe = describe,
                                    .multimodal = Multimodal{}});

}  // namespace
}  // namespace trimtab
