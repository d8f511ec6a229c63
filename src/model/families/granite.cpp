#include "model/families/transformer.h"
#include "model/family.h"

namespace trimtab {
namespace {

Architecture describe(const ConfigReader& config) {
  const auto factor = [&](const char* key) { return static_cast<float>(config.positive(key, 1)); };
  Transformer t = read_llama(config);
  t.model.embedding_scale = factor("embedding_multiplier");
  t.attention.scale = factor("attention_multiplier");
  t.first.scale = t.second.scale = factor("residual_multiplier");
  t.model.logit_scale = 1 / factor("logits_scaling");
  return t.assemble();
}

const RegisteredFamily kGranite({"granite", "GraniteForCausalLM", describe});

}  // namespace
}  // namespace trimtab
