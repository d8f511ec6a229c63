#include <cmath>

#include "core/text.h"
#include "model/families/common.h"
#include "model/families/expert_config.h"
#include "model/families/transformer.h"
#include "model/family.h"
#include "model/mixers/latent_attention.h"

namespace trimtab {
namespace {

constexpr const char* kDeepseek = R"({"q_lora_rank": 1536, "kv_lora_rank": 512,
  "qk_rope_head_dim": 64, "qk_nope_head_dim": 128, "v_head_dim": 128, "n_routed_experts": 256,
  "num_experts_per_tok": 8, "moe_intermediate_size": 2048, "n_group": 8, "topk_group": 4,
  "routed_scaling_factor": 2.5})";
constexpr const char* kGlm = R"({"q_lora_rank": 768, "qk_nope_head_dim": 192, "v_head_dim": 256,
  "n_routed_experts": 64, "num_experts_per_tok": 4, "moe_intermediate_size": 1536, "n_group": 1,
  "topk_group": 1, "routed_scaling_factor": 1.8, "rms_norm_eps": 1e-5})";

LatentAttentionSpec read_attention(const ConfigReader& config, const AttentionSpec& usual) {
  if (usual.kv_heads != usual.heads)
    config.reject("num_key_value_heads", "latent attention has one for each query head");
  if (usual.dropout > 0) config.reject("attention_dropout", "only 0 is supported");
  LatentAttentionSpec attention;
  attention.heads = usual.heads;
  if (config.has("q_lora_rank")) attention.query_rank = config.size("q_lora_rank", limit::kHidden);
  attention.kv_rank = config.size("kv_lora_rank", limit::kHidden);
  attention.rope_dim = config.size("qk_rope_head_dim", limit::kHeadDim / 2);
  attention.plain_dim = config.size("qk_nope_head_dim", limit::kHeadDim / 2);
  attention.value_dim = config.size("v_head_dim", limit::kHeadDim);
  attention.interleaved = config.flag("rope_interleave", true);
  attention.bias = usual.qkv_bias;
  if (attention.bias && attention.query_rank == 0)
    config.reject("attention_bias", "it is supported only with a q_lora_rank");
  attention.rope = read_rope(config, attention.rope_dim);

  const ConfigReader rope = rope_parameters(config);
  double sharpening = 1;
  if (rope.text("rope_type", rope.text("type", "default")) != "default") {
    sharpening +=
        0.1 * rope.number("mscale_all_dim", 0) * std::log(std::max(rope.number("factor", 1), 1.0));
  }
  attention.scale =
      static_cast<float>(sharpening * sharpening /
                         std::sqrt(static_cast<double>(attention.rope_dim + attention.plain_dim)));
  return attention;
}

ExpertsSpec read_grouped_experts(const ConfigReader& config, Transformer& t) {
  if (config.text("scoring_func", "sigmoid") != "sigmoid")
    config.reject("scoring_func", "only sigmoid is supported");
  ExpertsSpec experts = read_experts(config, t.model, t.mlp.activation, {"n_routed_experts"});
  experts.router.corrected = true;
  RouteAttrs& route = experts.router.route;
  route.sigmoid = true;
  route.normalised = config.flag("norm_topk_prob", true);
  route.scale = static_cast<float>(config.positive("routed_scaling_factor"));
  route.groups = config.size("n_group", experts.count);
  route.top_groups = config.size("topk_group", route.groups);
  const int64_t in_group = experts.count / route.groups;
  if (experts.count % route.groups != 0 || in_group < 2)
    config.reject("n_group",
                  cat("the ", experts.count, " experts must make equal groups of 2 or more"));
  if (route.top_k > route.top_groups * in_group)
    config.reject("topk_group", cat("that many groups must hold ", route.top_k, " experts"));
  MlpSpec& shared = experts.shared.emplace(t.mlp);
  shared.names = mlp_names("mlp.shared_experts");
  shared.intermediate =
      experts.intermediate *
      config.size("n_shared_experts", limit::kIntermediate / experts.intermediate, 1);
  t.model.experts = {
      .count = experts.count, .published = a_tensor_for_each_expert(), .named_as_modules = true};
  return experts;
}

Architecture describe(const ConfigReader& config, const std::function<bool(int64_t)>& is_dense) {
  Transformer t = read_llama_shape(config);
  t.mlp.bias = false;
  t.model.default_lora_targets = {"q_proj", "q_b_proj", "kv_b_proj"};
  // A further layer predicts several tokens, when generating.
  t.model.unchanged = {cat(".layers.", t.model.layers, ".")};
  t.first.mixer = std::make_shared<LatentAttentionSpec>(read_attention(config, t.attention));
  const auto experts = std::make_shared<ExpertsSpec>(read_grouped_experts(config, t));
  return t.assemble([&](Transformer::Layer& layer) {
    if (!is_dense(layer.index)) layer.sublayers.back().mixer = experts;
  });
}

Architecture describe_deepseek(const ConfigReader& config) {
  if (config.integer("moe_layer_freq", 1) != 1)
    config.reject("moe_layer_freq", "only 1 is supported");
  const int64_t dense = config.integer("first_k_dense_replace", 3);
  return describe(config.over(kDeepseek), [&](int64_t i) { return i < dense; });
}

Architecture describe_glm(const ConfigReader& config) {
  const char* key = "mlp_layer_types";
  const std::vector<std::string> types = config.texts(key);
  return describe(config.over(kGlm).over(kDeepseek), [&](int64_t i) {
    if (!config.has(key)) return i == 0;
    if (i >= std::ssize(types) || (types[index_of(i)] != "dense" && types[index_of(i)] != "sparse"))
      config.reject(key, "expected dense or sparse for each layer");
    return types[index_of(i)] == "dense";
  });
}

const RegisteredFamily kV3({"deepseek_v3", "DeepseekV3ForCausalLM", describe_deepseek});
const RegisteredFamily kLite({"glm4_moe_lite", "Glm4MoeLiteForCausalLM", describe_glm});

}  // namespace
}  // namespace trimtab
