#include "model/families/families.h"

namespace trimtab {

Architecture describe_qwen2(const ConfigReader& config) {
  Architecture a = describe_llama(config);
  a.qkv_bias = true;
  a.attention_out_bias = a.mlp_bias = false;

  for (const std::string& type : config.texts("layer_types")) {
    if (type != "full_attention")
      config.reject("layer_types", "only \"full_attention\" is supported");
  }
  const bool has_window = !config.mentions("sliding_window") || config.has("sliding_window");
  if (!config.has("layer_types") && config.flag("use_sliding_window", false) && has_window &&
      config.integer("max_window_layers", 28) < a.layers) {
    config.reject("use_sliding_window",
                  "sliding-window attention is not supported; set it to false");
  }
  return a;
}

}  // namespace trimtab
