#include "model/families/common.h"
#include "model/families/transformer.h"
#include "model/family.h"

namespace trimtab {

Transformer read_qwen3(const ConfigReader& config) {
  Transformer t = read_qwen2(config.over(R"({"head_dim": 128})"));
  t.attention.names.query_norm = "self_attn.q_norm";
  t.attention.names.key_norm = "self_attn.k_norm";
  t.attention.qkv_bias = t.attention.out_bias = config.flag("attention_bias", false);
  return t;
}

namespace {

Architecture describe(const ConfigReader& config) { return read_qwen3(config).assemble(); }

/// A text token has the same position along all axes of its RoPE, which so is the usual one.
Architecture describe_vl(const ConfigReader& config) {
  require_text_type(config, "qwen3_vl_text");
  Transformer t = read_qwen3(config.over(R"({"rope_theta": 500000})"));
  t.windows.clear();
  return t.assemble();
}

const RegisteredFamily kQwen3({"qwen3", "Qwen3ForCausalLM", describe});
const RegisteredFamily kQwen3Vl({.model_type = "qwen3_vl",
                                 .transformers_class = "Qwen3VLForConditionalGeneration",
                                 .describe = describe_vl,
                                 .multimodal = Multimodal{}});

}  // namespace
}  // namespace trimtab
