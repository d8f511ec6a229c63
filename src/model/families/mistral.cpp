#include "model/families/families.h"

namespace trimtab {

Architecture describe_mistral(const ConfigReader& config) {
  Architecture a = describe_llama(config);
  a.kv_heads = read_kv_heads(config, a.heads, 8);
  a.qkv_bias = a.attention_out_bias = a.mlp_bias = false;
  a.windows.assign(static_cast<std::size_t>(a.layers), read_window(config));
  if (config.has("layer_types"))
    config.reject("layer_types", "every layer of a Mistral model has the same window");
  return a;
}

}  // namespace trimtab
