#include "model/families/common.h"

#include "core/text.h"

namespace trimtab {

int64_t read_kv_heads(const ConfigReader& config, int64_t heads, int64_t fallback) {
  const std::string key = "num_key_value_heads";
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

Activation read_gelu(const ConfigReader& config, const std::string& key, const char* fallback) {
  const std::string name = config.text(key, fallback);
  if (name == "gelu") return Activation::Gelu;
  if (name != "gelu_new" && name != "gelu_fast" && name != "gelu_pytorch_tanh")
    config.reject(key, "only gelu, gelu_new, gelu_fast and gelu_pytorch_tanh are supported");
  return Activation::GeluByTanh;
}

int64_t read_window(const ConfigReader& config) {
  const bool is_null = config.mentions("sliding_window") && !config.has("sliding_window");
  return is_null ? 0 : config.size("sliding_window", limit::kTokens, 4096);
}

float read_dropout(const ConfigReader& config, const std::string& key, double fallback) {
  const auto probability = static_cast<float>(config.number(key, fallback));
  if (probability >= 1) config.reject(key, "expected a probability below 1");
  return probability;
}

}  // namespace trimtab
