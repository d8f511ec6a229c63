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
  t.set_windows(config, window, [&](int64_t i) {
    return window > 0 && i >= config.integer("max_window_layers", 28);
  });
  return t;
}

namespace {

Architecture describe(const ConfigReader& config) { return read_qwen2(config).assemble(); }

const RegisteredFamily kQwen2({"qwen2", "Qwen2ForCausalLM", describe});

}  // namespace
}  // namespace trimtab
