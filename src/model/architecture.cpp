#include "model/architecture.h"

#include <algorithm>
#include <cmath>
#include <ranges>
#include <utility>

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

DType stored_dtype(const ConfigReader& config, DType fallback) {
  const std::string key = config.has("dtype") ? "dtype" : "torch_dtype";
  if (!config.has(key)) return fallback;
  const std::string name = config.text(key, "");
  if (name == "bfloat16") return DType::BF16;
  if (name == "float16") return DType::F16;
  if (name != "float32") config.reject(key, "weights must be float32, bfloat16 or float16");
  return DType::F32;
}

void read_fp8(const ConfigReader& method, Architecture& architecture) {
  if (method.text("fmt", "e4m3") != "e4m3") method.reject("fmt", "only e4m3 is supported");
  architecture.stored_format = PackedFormat::Fp8;
  architecture.unquantised = method.texts("modules_to_not_convert");
  const char* key = "weight_block_size";
  if (!method.has(key)) {
    if (!method.mentions(key)) architecture.scale_block = {128, 128};
    return;
  }
  const std::vector<double> block = method.numbers(key);
  const auto is_size = [](double size) {
    return size >= 1 && size <= limit::kHidden && size == std::floor(size);
  };
  if (block.size() != 2 || !std::ranges::all_of(block, is_size))
    method.reject(key, "expected a number of rows and one of columns");
  architecture.scale_block = {std::llround(block[0]), std::llround(block[1])};
}

void read_quantisation(const ConfigReader& config, Architecture& architecture) {
  const ConfigReader method = config.object("quantization_config");
  const std::string name = method.text("quant_method", "");
  if (name == "fp8") {
    read_fp8(method, architecture);
    return;
  }
  if (name == "mxfp4" && architecture.experts.transposed) {
    architecture.stored_format = PackedFormat::Mxfp4;
    return;
  }
  const std::string type = method.text("bnb_4bit_quant_type", "fp4");
  if (name != "bitsandbytes" || !method.flag("load_in_4bit", method.flag("_load_in_4bit", false)) ||
      (type != "nf4" && type != "fp4")) {
    config.reject(
        "quantization_config",
        "of quantised models only bitsandbytes' 4 bits, fp8 and gpt-oss's mxfp4 are read; "
        "use the original weights");
  }
  architecture.quantisation =
      quantisation_of(type == "fp4", method.flag("bnb_4bit_use_double_quant", false));
  architecture.unquantised = method.texts("llm_int8_skip_modules");
}

void require_one_label(const ConfigReader& config) {
  const ConfigReader labels = config.object("id2label");
  if (labels.has("0") ? labels.has("1") : config.number("num_labels", 2) != 1)
    config.reject("architectures", "of classifiers only a reward model, with one label, is read");
}

Architecture read_text_model(const ConfigReader& config, const Family& family) {
  if (!config.flag("is_causal", true)) config.reject("is_causal", "attention is always causal");
  if (!family.reads_per_layer_config && !config.object("per_layer_config").empty())
    config.reject("per_layer_config", "all layers must have the same settings");
  Architecture a = family.describe(config);
  limit_weights(config, family, a);
  a.dtype = stored_dtype(config, DType::F32);
  a.initializer_range = static_cast<float>(config.number("initializer_range", 0.02));
  return a;
}

Architecture read_multimodal(const ConfigReader& config, const Family& family,
                             const Multimodal& around) {
  if (!config.has("text_config")) config.reject("text_config", "it has to describe the text model");
  Architecture a = read_text_model(config.object("text_config"), family);
  ModuleNames& names = a.names;
  const std::string base = "model.language_model.";
  for (std::string* name : {&names.embedding, &names.layers, &names.final_norm})
    name->replace(0, names.base.size(), base);
  names.other_bases = {base, std::exchange(names.base, base)};
  if (around.text_comes_first) {
    names.base_in_files = "language_model.model.";
    names.head_in_files = "language_model.lm_head";
  }
  a.multimodal = true;
  a.unchanged.insert(a.unchanged.end(), {"visual.", "vision_tower.", "multi_modal_projector.",
                                         "embed_vision.", "audio_tower.", "embed_audio."});
  a.tied_head = config.flag("tie_word_embeddings", around.tied_head);
  a.dtype = stored_dtype(config, a.dtype);
  return a;
}

}  // namespace

std::string ModuleNames::in_files(const std::string& module) const {
  if (module == head) return head_in_files;
  if (module == kScoreModule) return module;
  return base_in_files.empty() ? module : base_in_files + module.substr(base.size());
}

bool Architecture::leaves_unchanged(const std::string& tensor) const {
  return std::ranges::any_of(
      unchanged, [&](const std::string& part) { return tensor.find(part) != std::string::npos; });
}

bool Architecture::divides_among(int64_t ranks) const {
  // The mesh has one key-value axis.
  const auto divides = [&,
                        copies = kv_copies(static_cast<int>(ranks))](const SublayerSpec& sublayer) {
    const int own = sublayer.mixer->kv_copies(static_cast<int>(ranks));
    return sublayer.mixer->divides_among(ranks) && (own == 1 || own == copies);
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

int64_t Architecture::causal_up_to() const {
  int64_t length = INT64_MAX;
  for (const SublayerSpec& sublayer : std::views::join(layer_specs))
    length = std::min(length, sublayer.mixer->causal_up_to());
  return length;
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
  bool scores = false;
  for (const std::string& name : config.texts("architectures")) {
    scores |= name.ends_with(kClassifierSuffix);
    // Early Llama configs spell the class "LLaMAForCausalLM".
    if (!scores && !name.ends_with("ForCausalLM") && name != family.transformers_class) {
      config.reject("architectures", cat("only ", family.transformers_class, " can be fine-tuned"));
    }
  }
  if (config.has("transformers_weights")) {
    config.reject(
        "transformers_weights",
        "weights are read under their usual names only; rename that file, and remove this key");
  }
  Architecture architecture = family.multimodal
                                  ? read_multimodal(config, family, *family.multimodal)
                                  : read_text_model(config, family);
  if (config.has("quantization_config")) read_quantisation(config, architecture);
  architecture.family = family.model_type;
  architecture.transformers_class = family.transformers_class;
  if (scores) {
    require_one_label(config);
    architecture.scores = architecture.tied_head = true;
  }
  return architecture;
}

}  // namespace trimtab
