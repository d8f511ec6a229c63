#include "model/architecture.h"

#include <algorithm>
#include <ranges>

#include "core/text.h"
#include "model/family.h"

namespace trimtab {
namespace {

MixerCost cost_of(const LayerSpec& layer, int64_t hidden) {
  MixerCost cost;
  for (const SublayerSpec& sublayer : layer) cost += sublayer.mixer->cost(hidden);
  return cost;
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
  const int64_t weights = a.cost().weights;
  if (weights <= limit::kLayerWeights) return;
  std::string sizes = cat("a hidden size of ", a.hidden);
  const LayerSpec& layer = a.layer_specs.front();
  for (const SublayerSpec& sublayer : layer)
    sizes += cat(&sublayer == &layer.back() ? " and " : ", ", sublayer.mixer->summary());
  config.reject(family.layers_key, cat("with ", sizes, " the layers have ", weights,
                                       " weights, and the limit is ", limit::kLayerWeights));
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

bool Architecture::divides_among(int64_t ranks) const {
  const auto divides = [&](const SublayerSpec& sublayer) {
    return sublayer.mixer->divides_among(ranks);
  };
  return ranks <= vocabulary && (positions == 0 || ranks <= positions) &&
         std::ranges::all_of(std::views::join(layer_specs), divides);
}

int Architecture::kv_copies(int ranks) const {
  int copies = 1;
  for (const SublayerSpec& sublayer : std::views::join(layer_specs))
    copies = std::max(copies, sublayer.mixer->kv_copies(ranks));
  return copies;
}

MixerCost Architecture::cost() const {
  MixerCost cost;
  for (const LayerSpec& layer : layer_specs) cost += cost_of(layer, hidden);
  return cost;
}

int64_t Architecture::layer_weights() const {
  int64_t most = 0;
  for (const LayerSpec& layer : layer_specs) most = std::max(most, cost_of(layer, hidden).weights);
  return most;
}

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
