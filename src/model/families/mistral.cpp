#include "model/families/common.h"
#include "model/families/transformer.h"
#include "model/family.h"

namespace trimtab {

Transformer read_mistral(const ConfigReader& config, const RopeDefaults& rope) {
  Transformer t = read_llama(config, rope);
  t.attention.kv_heads = read_kv_heads(config, t.attention.heads, 8);
  t.attention.qkv_bias = t.attention.out_bias = t.mlp.bias = false;
  t.attention.window = read_window(config);
  if (config.has("layer_types"))
    config.reject("layer_types", "every layer of a Mistral model has the same window");
  return t;
}

namespace {

Architecture describe(const ConfigReader& config) { return read_mistral(config).assemble(); }

Architecture describe_ministral3(const ConfigReader& given) {
  const ConfigReader config = given.over(R"({"head_dim": 128, "rms_norm_eps": 1e-5,
    "pad_token_id": 11, "sliding_window": null, "rope_parameters": {"type": "yarn",
    "rope_theta": 1000000, "factor": 16, "original_max_position_embeddings": 16384, "mscale": 1,
    "mscale_all_dim": 1, "llama_4_scaling_beta": 0.1}})");
  Transformer t = read_mistral(config);
  const ConfigReader rope = rope_parameters(config);
  t.attention.rope.growth = static_cast<float>(rope.number("llama_4_scaling_beta"));
  t.attention.rope.context = rope.size("original_max_position_embeddings", limit::kTokens);
  return t.assemble();
}

Architecture describe_with_vision(const ConfigReader& config) {
  const std::string type = config.text("model_type", "mistral");
  if (type != "mistral" && type != "ministral3")
    config.reject("model_type", "expected mistral or ministral3");
  return type == "mistral" ? describe(config) : describe_ministral3(config);
}

const RegisteredFamily kMistral({"mistral", "MistralForCausalLM", describe});
const RegisteredFamily kMinistral3({"ministral3", "Ministral3ForCausalLM", describe_ministral3});
const RegisteredFamily kMistral3({.model_type = "mistral3",
                                  .transformers_class = "Mistral3ForConditionalGeneration",
                                  .describe = describe_with_vision,
                                  .multimodal = Multimodal{.tied_head = true,
                                                           .text_comes_first = true}});

}  // namespace
}  // namespace trimtab
