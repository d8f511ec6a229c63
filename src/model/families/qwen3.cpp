#include "model/families/transformer.h"
#include "model/family.h"
#include "model/rope.h"

namespace trimtab {
namespace {

Architecture describe(const ConfigReader& config) {
  Transformer t = read_qwen2(config);
  t.attention.names.query_norm = "self_attn.q_norm";
  t.attention.names.key_norm = "self_attn.k_norm";
  t.attention.qkv_bias = t.attention.out_bias = config.flag("attention_bias", false);
  t.attention.head_dim = config.size("head_dim", limit::kHeadDim, 128);
  t.model.rope = read_rope(config, t.attention.head_dim);
  return t.assemble();
}

const RegisteredFamily kQwen3({"qwen3", "Qwen3ForCausalLM", describe});

}  // namespace
}  // namespace trimtab
