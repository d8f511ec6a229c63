#include "model/families/expert_config.h"
#include "model/families/transformer.h"
#include "model/family.h"

namespace trimtab {
namespace {

Architecture describe(const ConfigReader& given) {
  const ConfigReader config = given.over(R"({"rms_norm_eps": 1e-5, "sliding_window": null,
    "num_experts": 8, "num_experts_per_tok": 2})");
  if (config.number("router_jitter_noise", 0) > 0)
    config.reject("router_jitter_noise", "only 0 is supported");
  Transformer t = read_mistral(config, {.theta = 1e6});
  t.second.mixer = std::make_shared<ExpertsSpec>(
      read_experts(config, t.model, t.mlp.activation, {.intermediate = "intermediate_size"}));
  t.model.experts.published = {{{".mlp.", ".block_sparse_moe."}}, {"w1", "w3", "w2"}};
  t.model.experts.named_as_modules = true;
  return t.assemble();
}

const RegisteredFamily kMixtral({"mixtral", "MixtralForCausalLM", describe});

}  // namespace
}  // namespace trimtab
