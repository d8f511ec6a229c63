#include "model/families/transformer.h"

#include <utility>

namespace trimtab {

Architecture Transformer::assemble() const {
  Architecture a = model;
  a.heads = attention.heads;
  a.kv_heads = attention.kv_heads;
  const SublayerSpec second{mlp_norm, std::make_shared<MlpSpec>(mlp), parallel_residual};
  for (std::size_t i = 0; std::cmp_less(i, a.layers); ++i) {
    const auto own = std::make_shared<AttentionSpec>(attention);
    if (!windows.empty()) own->window = windows[i];
    a.layer_specs.push_back({{attention_norm, own}, second});
  }
  return a;
}

}  // namespace trimtab
