#include "model/families/common.h"
#include "model/families/transformer.h"
#include "model/family.h"

namespace trimtab {
namespace {

Architecture describe(const ConfigReader& given) {
  const ConfigReader config = given.over(R"({"rms_norm_eps": 1e-5, "pad_token_id": 32000,
    "sliding_window": null, "max_position_embeddings": 4096,
    "original_max_position_embeddings": 4096})");
  Transformer t = read_llama(config, {.share = 1, .calls_longrope_yarn = true});
  t.attention.names = {.query = "self_attn.qkv_proj", .out = "self_attn.o_proj"};
  t.attention.qkv_form = QkvForm::InTurn;
  t.attention.qkv_bias = t.attention.out_bias = t.mlp.bias = false;
  t.attention.window = read_window(config);
  t.mlp.names.gate = t.mlp.names.up = "mlp.gate_up_proj";
  t.model.default_lora_targets = {"qkv_proj"};
  t.model.residual_dropout = read_dropout(config, "resid_pdrop", 0);
  return t.assemble();
}

const RegisteredFamily kPhi3({"phi3", "Phi3ForCausalLM", describe});

}  // namespace
}  // namespace trimtab
