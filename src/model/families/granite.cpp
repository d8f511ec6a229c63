#include "model/families/expert_config.h"
#include "model/families/transformer.h"
#include "model/family.h"

namespace trimtab {
namespace {

Transformer read_granite(const ConfigReader& config) {
  const auto factor = [&](const char* key) { return static_cast<float>(config.positive(key, 1)); };
  Transformer t = read_llama(config);
  t.model.embedding_scale = factor("embedding_multiplier");
  t.model.scales_noise = true;
  t.attention.scale = factor("attention_multiplier");
  t.first.scale = t.second.scale = factor("residual_multiplier");
  t.model.logit_scale = 1 / factor("logits_scaling");
  return t;
}

Architecture describe(const ConfigReader& config) { return read_granite(config).assemble(); }

Architecture describe_moe(const ConfigReader& given) {
  const ConfigReader config = given.over(R"({"num_local_experts": 8, "num_experts_per_tok": 2})");
  Transformer t = read_granite(config);
  const auto experts = std::make_shared<ExpertsSpec>(
      read_experts(config, t.model, t.mlp.activation, {"num_local_experts", "intermediate_size"}));
  experts->module = "block_sparse_moe.experts";
  experts->router.module = "block_sparse_moe.router";
  t.second.mixer = experts;
  t.model.experts.published.renamed = {{".experts.gate_up_proj", ".input_linear.weight"},
                                       {".experts.down_proj", ".output_linear.weight"},
                                       {".router.weight", ".router.layer.weight"}};
  return t.assemble();
}

const RegisteredFamily kGranite({"granite", "GraniteForCausalLM", describe});
const RegisteredFamily kGraniteMoe({"granitemoe", "GraniteMoeForCausalLM", describe_moe});

}  // namespace
}  // namespace trimtab
