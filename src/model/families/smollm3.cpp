#include "model/families/common.h"
#include "model/families/transformer.h"
#include "model/family.h"

namespace trimtab {
namespace {

Architecture describe(const ConfigReader& given) {
  const ConfigReader config = given.over(R"({"num_key_value_heads": 4, "pad_token_id": 128004,
    "tie_word_embeddings": true, "sliding_window": null})");
  Transformer t = read_llama(config, {.theta = 2e6});
  // Despite its name, the list has a 1 for each layer with RoPE.
  std::vector<double> has_rope = config.numbers("no_rope_layers");
  if (config.has("no_rope_layers") && std::ssize(has_rope) < t.model.layers)
    config.reject("no_rope_layers", "expected an entry for each layer");
  for (int64_t i = std::ssize(has_rope); i < t.model.layers; ++i)
    has_rope.push_back((i + 1) % config.size("no_rope_layer_interval", limit::kLayers, 4) == 0 ? 0
                                                                                               : 1);
  const int64_t window = config.flag("use_sliding_window", false) ? read_window(config) : 0;
  t.set_windows(config, window,
                [&](int64_t i) { return window > 0 && has_rope[index_of(i)] == 0; });
  return t.assemble([&](Transformer::Layer& layer) {
    if (has_rope[index_of(layer.index)] == 0) layer.attention.rope = {};
  });
}

const RegisteredFamily kSmolLm3({"smollm3", "SmolLM3ForCausalLM", describe});

}  // namespace
}  // namespace trimtab
