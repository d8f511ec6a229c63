#include "model/families/common.h"
#include "model/families/transformer.h"
#include "model/family.h"

namespace trimtab {

Transformer read_qwen2(const ConfigReader& config) {
  Transformer t = read_llama(config);
  t.attention.kv_heads = read_kv_heads(config, t.attention.heads, 32);
  t.attention.qkv_bias = true;
  t.attention.out_bias = t.mlp.bias = false;

  const int64_t window = config.flag("use_sliding_window", false) ? read_window(config) : 0;
  const std::vector<std::string> types = config.texts("layer_types");
  if (config.has("layer_types") && std::ssize(types) != t.model.layers)
    config.reject("layer_types", "expected an entry for each layer");
  for (const std::string& type : types) {
    if (type != "full_attention" && (type != "sliding_attention" || window == 0))
      config.reject("layer_types", "expected full_attention, or with a window sliding_attention");
    t.windows.push_back(type == "full_attention" ? 0 : window);
  }
  for (int64_t i = std::ssize(types); i < t.model.layers; ++i)
    t.windows.push_back(i < config.integer("max_window_layers", 28) ? 0 : window);
  return t;
}

namespace {

Architecture describe(const ConfigReader& config) { return read_qwen2(config).assemble(); }

const RegisteredFamily kQwen2({"qwen2", "Qwen2ForCausalLM", describe});

}  // namespace
}  // namespace trimtab
