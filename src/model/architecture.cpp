#include "model/architecture.h"

#include "core/text.h"
#include "model/families/families.h"

namespace trimtab {
namespace {

struct Family {
  std::string_view model_type;
  std::string_view transformers_class;
  Architecture (*describe)(const ConfigReader&);
  const char* layers_key = "num_hidden_layers";
};

constexpr Family kFamilies[] = {
    {"llama", "LlamaForCausalLM", describe_llama},
    {"qwen2", "Qwen2ForCausalLM", describe_qwen2},
    {"qwen3", "Qwen3ForCausalLM", describe_qwen3},
    {"mistral", "MistralForCausalLM", describe_mistral},
    {"gpt_neox", "GPTNeoXForCausalLM", describe_gpt_neox},
    {"gpt2", "GPT2LMHeadModel", describe_gpt2, "n_layer"},
};

const Family& family_of(const ConfigReader& config) {
  std::string known;
  for (const Family& family : kFamilies) {
    if (config.text("model_type", "") == family.model_type) return family;
    known += cat(known.empty() ? "" : ", ", family.model_type);
  }
  config.reject("model_type", cat("this architecture is not supported, as no mixture-of-experts or "
                                  "vision model is; use a model of type ",
                                  known));
}

/// Sizes that are each within their limit can still make too large a model between them.
void limit_weights(const ConfigReader& config, const Family& family, const Architecture& a) {
  for (const auto& [key, rows] :
       {std::pair{"vocab_size", a.vocabulary}, {"n_positions", a.positions}}) {
    if (rows * a.hidden > limit::kTableWeights) {
      config.reject(key, cat("with a hidden size of ", a.hidden, " its table has ", rows * a.hidden,
                             " weights, and the limit is ", limit::kTableWeights));
    }
  }
  if (const int64_t weights = a.layers * a.layer_weights(); weights > limit::kLayerWeights) {
    config.reject(family.layers_key,
                  cat("with a hidden size of ", a.hidden, ", ", a.heads, " heads of ", a.head_dim,
                      " and an MLP of ", a.intermediate, " the layers have ", weights,
                      " weights, and the limit is ", limit::kLayerWeights));
  }
}

DType stored_dtype(const ConfigReader& config) {
  const std::string key = config.has("dtype") ? "dtype" : "torch_dtype";
  const std::string name = config.text(key, "float32");
  if (name == "bfloat16") return DType::BF16;
  if (name == "float16") return DType::F16;
  if (name != "float32") config.reject(key, "weights must be float32, bfloat16 or float16");
  return DType::F32;
}

void read_quantisation(const ConfigReader& config, Architecture& architecture) {
  const ConfigReader method = config.object("quantization_config");
  if (method.text("quant_method", "") != "bitsandbytes" ||
      !method.flag("load_in_4bit", method.flag("_load_in_4bit", false)) ||
      method.text("bnb_4bit_quant_type", "fp4") != "nf4") {
    config.reject("quantization_config",
                  "of quantised models only bitsandbytes' NF4 is read; use the original weights");
  }
  architecture.quantisation =
      method.flag("bnb_4bit_use_double_quant", false) ? Quantisation::NestedNf4 : Quantisation::Nf4;
  architecture.unquantised = method.texts("llm_int8_skip_modules");
}

}  // namespace

Architecture read_architecture(const std::string& config_text) {
  const ConfigReader config(config_text);
  const Family& family = family_of(config);
  for (const std::string& name : config.texts("architectures")) {
    // Early Llama configs spell the class "LLaMAForCausalLM".
    if (!name.ends_with("ForCausalLM") && name != family.transformers_class) {
      config.reject("architectures", cat("only ", family.transformers_class, " can be fine-tuned"));
    }
  }
  if (!config.flag("is_causal", true)) config.reject("is_causal", "attention is always causal");
  if (!config.object("per_layer_config").empty())
    config.reject("per_layer_config", "all layers must have the same settings");
  if (config.has("transformers_weights")) {
    config.reject(
        "transformers_weights",
        "weights are read under their usual names only; rename that file, and remove this key");
  }
  Architecture architecture = family.describe(config);
  limit_weights(config, family, architecture);
  if (config.has("quantization_config")) read_quantisation(config, architecture);
  architecture.family = family.model_type;
  architecture.dtype = stored_dtype(config);
  architecture.initializer_range = static_cast<float>(config.number("initializer_range", 0.02));
  return architecture;
}

}  // namespace trimtab
