#include "model/families/families.h"
#include "model/rope.h"

namespace trimtab {

Architecture describe_qwen3(const ConfigReader& config) {
  Architecture a = describe_qwen2(config);
  a.names.query_norm = "self_attn.q_norm";
  a.names.key_norm = "self_attn.k_norm";
  a.qkv_bias = a.attention_out_bias = config.flag("attention_bias", false);
  a.head_dim = config.size("head_dim", limit::kHeadDim, 128);
  a.rope = read_rope(config, a.head_dim);
  return a;
}

}  // namespace trimtab
