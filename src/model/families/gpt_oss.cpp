#include "model/families/common.h"
#include "model/families/expert_config.h"
#include "model/families/transformer.h"
#include "model/family.h"

namespace trimtab {
namespace {

constexpr const char* kDefaults = R"({"head_dim": 64, "num_key_value_heads": 8,
  "attention_bias": true, "rms_norm_eps": 1e-5, "sliding_window": 128, "num_experts": 128,
  "num_experts_per_tok": 4, "max_position_embeddings": 131072, "rope_parameters":
  {"rope_type": "yarn", "factor": 32, "truncate": false,
  "original_max_position_embeddings": 4096}})";

Architecture describe(const ConfigReader& given) {
  const ConfigReader config = given.over(kDefaults);
  Transformer t = read_llama(config, {.theta = 150000});
  t.attention.names.sinks = "self_attn";
  t.set_windows(config, read_window(config), [](int64_t i) { return i % 2 == 0; });
  const auto experts = std::make_shared<ExpertsSpec>(
      read_experts(config, t.model, Activation::Silu, {.intermediate = "intermediate_size"}));
  experts->router.module = "mlp.router";
  experts->bias = experts->router.bias = true;
  experts->activation.limit = static_cast<float>(config.positive("swiglu_limit", 7));
  experts->activation.alpha = static_cast<float>(config.positive("swiglu_alpha", 1.702));
  t.second.mixer = experts;
  t.model.experts.transposed = true;
  if (config.object("quantization_config").text("quant_method", "") == "mxfp4") {
    for (const char* key : {"hidden_size", "intermediate_size"}) {
      if (config.integer(key, 0) % 32 != 0) config.reject(key, "MXFP4 needs a multiple of 32");
    }
  }
  return t.assemble();
}

const RegisteredFamily kGptOss({"gpt_oss", "GptOssForCausalLM", describe});

}  // namespace
}  // namespace trimtab
