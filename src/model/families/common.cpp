#include "core/text.h"
#include "model/families/families.h"

namespace trimtab {

int64_t read_layers(const ConfigReader& config, const std::string& key) {
  constexpr int64_t kMostLayers = 1024;
  if (config.size(key) > kMostLayers) config.reject(key, cat("the limit is ", kMostLayers));
  return config.size(key);
}

int64_t read_even_heads(const ConfigReader& config, const std::string& key, const Architecture& a) {
  if (a.hidden % a.heads != 0) config.reject(key, cat("the ", a.heads, " heads must divide it"));
  return a.hidden / a.heads;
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
  return is_null ? 0 : config.size("sliding_window", 4096);
}

std::vector<std::string> read_dropouts(const ConfigReader& config,
                                       const std::vector<std::string>& keys, double fallback) {
  std::vector<std::string> on;
  for (const std::string& key : keys) {
    if (config.number(key, fallback) > 0) on.push_back(key);
  }
  return on;
}

}  // namespace trimtab
