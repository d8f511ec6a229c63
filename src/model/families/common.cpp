#include "model/families/common.h"

#include "core/text.h"

namespace trimtab {

int64_t read_kv_heads(const ConfigReader& config, int64_t heads, int64_t fallback,
                      const std::string& key) {
  const int64_t kv_heads = config.size(key, limit::kHeads, config.mentions(key) ? heads : fallback);
  if (heads % kv_heads != 0)
    config.reject(key, cat(kv_heads, " must divide the ", heads, " attention heads"));
  return kv_heads;
}

int64_t read_even_heads(const ConfigReader& config, const std::string& key, int64_t hidden,
                        int64_t heads) {
  if (hidden % heads != 0) config.reject(key, cat("the ", heads, " heads must divide it"));
  if (hidden / heads > limit::kHeadDim)
    config.reject(
        key, cat("each of the ", heads, " heads may have ", limit::kHeadDim, " channels at most"));
  return hidden / heads;
}

Activation read_activation(const ConfigReader& config, const std::string& key,
                           const char* fallback) {
  const std::string name = config.text(key, fallback);
  if (name == "silu" || name == "swish") return Activation::Silu;
  if (name == "gelu") return Activation::Gelu;
  if (name != "gelu_new" && name != "gelu_fast" && name != "gelu_pytorch_tanh")
    config.reject(key, "only silu, gelu, gelu_new, gelu_fast and gelu_pytorch_tanh are supported");
  return Activation::GeluByTanh;
}

std::vector<bool> read_layer_types(const ConfigReader& config, int64_t layers, const char* other,
                                   const std::function<bool(int64_t)>& by_default) {
  const std::vector<std::string> types = config.texts("layer_types");
  if (config.has("layer_types") && std::ssize(types) != layers)
    config.reject("layer_types", "expected an entry for each layer");
  std::vector<bool> is_other;
  for (const std::string& type : types) {
    if (type != "full_attention" && type != other)
      config.reject("layer_types", cat("expected full_attention or ", other));
    is_other.push_back(type == other);
  }
  for (int64_t i = std::ssize(types); i < layers; ++i) is_other.push_back(by_default(i));
  return is_other;
}

int64_t read_window(const ConfigReader& config) {
  const bool is_null = config.mentions("sliding_window") && !config.has("sliding_window");
  return is_null ? 0 : config.size("sliding_window", limit::kTokens, 4096);
}

float read_softcap(const ConfigReader& config, const std::string& key) {
  return config.has(key) ? static_cast<float>(config.positive(key)) : 0;
}

void require_text_type(const ConfigReader& config, const std::string& type) {
  if (config.text("model_type", type) != type) config.reject("model_type", "expected " + type);
}

float read_dropout(const ConfigReader& config, const std::string& key, double fallback) {
  const auto probability = static_cast<float>(config.number(key, fallback));
  if (probability >= 1) config.reject(key, "expected a probability below 1");
  return probability;
}

}  // namespace trimtab
