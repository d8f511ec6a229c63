#include "model/families/common.h"
#include "model/families/expert_config.h"
#include "model/families/transformer.h"
#include "model/family.h"

namespace trimtab {
namespace {

constexpr const char* kDefaults = R"({"num_key_value_heads": 4, "head_dim": null,
  "intermediate_size": 6144, "num_experts": 128, "num_experts_per_tok": 8,
  "moe_intermediate_size": 768})";

Architecture describe(const ConfigReader& given) {
  const ConfigReader config = given.over(kDefaults);
  Transformer t = read_qwen3(config);
  t.windows.clear();
  t.attention.window = config.flag("use_sliding_window", false) ? read_window(config) : 0;
  const auto experts =
      std::make_shared<ExpertsSpec>(read_experts(config, t.model, t.mlp.activation));
  experts->router.route.normalised = config.flag("norm_topk_prob", false);
  t.model.experts.published = a_tensor_for_each_expert();
  t.model.experts.named_as_modules = true;
  const std::vector<double> dense = config.numbers("mlp_only_layers");
  const int64_t step = config.size("decoder_sparse_step", limit::kLayers, 1);
  return t.assemble([&](Transformer::Layer& layer) {
    if ((layer.index + 1) % step == 0 &&
        std::ranges::count(dense, static_cast<double>(layer.index)) == 0)
      layer.sublayers.back().mixer = experts;
  });
}

const RegisteredFamily kQwen3Moe({"qwen3_moe", "Qwen3MoeForCausalLM", describe});

}  // namespace
}  // namespace trimtab
