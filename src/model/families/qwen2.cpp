#include "model/families/families.h"

namespace trimtab {

Architecture describe_qwen2(const ConfigReader& config) {
  Architecture a = describe_llama(config);
  a.kv_heads = read_kv_heads(config, a.heads, 32);
  a.qkv_bias = true;
  a.attention_out_bias = a.mlp_bias = false;

  const int64_t window = config.flag("use_sliding_window", false) ? read_window(config) : 0;
  const std::vector<std::string> types = config.texts("layer_types");
  if (config.has("layer_types") && std::ssize(types) != a.layers)
    config.reject("layer_types", "expected an entry for each layer");
  for (const std::string& type : types) {
    if (type != "full_attention" && (type != "sliding_attention" || window == 0))
      config.reject("layer_types", "expected full_attention, or with a window sliding_attention");
    a.windows.push_back(type == "full_attention" ? 0 : window);
  }
  for (int64_t i = std::ssize(types); i < a.layers; ++i)
    a.windows.push_back(i < config.integer("max_window_layers", 28) ? 0 : window);
  return a;
}

}  // namespace trimtab
