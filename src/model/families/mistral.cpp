#include "model/families/common.h"
#include "model/families/transformer.h"
#include "model/family.h"

namespace trimtab {
namespace {

Architecture describe(const ConfigReader& config) {
  Transformer t = read_llama(config);
  t.attention.kv_heads = read_kv_heads(config, t.attention.heads, 8);
  t.attention.qkv_bias = t.attention.out_bias = t.mlp.bias = false;
  t.attention.window = read_window(config);
  if (config.has("layer_types"))
    config.reject("layer_types", "every layer of a Mistral model has the same window");
  return t.assemble();
}

const RegisteredFamily kMistral({"mistral", "MistralForCausalLM", describe});

}  // namespace
}  // namespace trimtab
