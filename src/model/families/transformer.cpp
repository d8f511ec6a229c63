#include "model/families/transformer.h"

#include "model/families/common.h"

namespace trimtab {

void Transformer::set_windows(const ConfigReader& config, int64_t window,
                              const std::function<bool(int64_t)>& slides_by_default) {
  for (const bool slides :
       read_layer_types(config, model.layers, "sliding_attention", slides_by_default)) {
    if (slides && window == 0)
      config.reject("layer_types", "sliding_attention needs a sliding_window that is in use");
    windows.push_back(slides ? window : 0);
  }
}

Architecture Transformer::assemble(const std::function<void(Layer&)>& change) const {
  Architecture a = model;
  a.heads = attention.heads;
  a.kv_heads = attention.kv_heads;
  for (int64_t i = 0; i < a.layers; ++i) {
    Layer layer{i, attention, mlp, {first, second}};
    if (!windows.empty()) layer.attention.window = windows[index_of(i)];
    if (change) change(layer);
    LayerSpec& own = a.layer_specs.emplace_back(std::move(layer.sublayers));
    if (!own[0].mixer) own[0].mixer = std::make_shared<AttentionSpec>(std::move(layer.attention));
    if (!own[1].mixer) own[1].mixer = std::make_shared<MlpSpec>(std::move(layer.mlp));
  }
  return a;
}

}  // namespace trimtab
