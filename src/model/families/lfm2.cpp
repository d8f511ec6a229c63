#include "core/text.h"
#include "model/families/common.h"
#include "model/families/transformer.h"
#include "model/family.h"
#include "model/mixers/convolution.h"

namespace trimtab {
namespace {

int64_t read_intermediate(const ConfigReader& config) {
  const char* key = config.has("block_ff_dim") ? "block_ff_dim" : "intermediate_size";
  const int64_t given = config.size(key, limit::kIntermediate);
  if (!config.flag("block_auto_adjust_ff_dim", true)) return given;
  int64_t size = 2 * given / 3;
  if (config.has("block_ffn_dim_multiplier")) {
    const double scaled = config.number("block_ffn_dim_multiplier") * static_cast<double>(size);
    size = round_up(static_cast<int64_t>(std::min<double>(scaled, 2 * limit::kIntermediate)),
                    config.size("block_multiple_of", limit::kIntermediate, 256));
  }
  if (size < 1 || size > limit::kIntermediate)
    config.reject(key, cat("once adjusted, it must be from 1 to ", limit::kIntermediate));
  return size;
}

Architecture describe(const ConfigReader& given) {
  const ConfigReader config = given.over(R"({"intermediate_size": 12288, "num_key_value_heads": 8,
    "pad_token_id": 0, "block_ffn_dim_multiplier": 1})");
  Transformer t = read_llama(config, {.theta = 1e6});
  Architecture& a = t.model;
  a.names.final_norm = "model.embedding_norm";
  a.default_lora_targets.emplace_back("in_proj");
  a.norm_epsilon = static_cast<float>(config.number("norm_eps", 1e-5));
  a.tied_head = config.flag("tie_embedding", config.flag("tie_word_embeddings", true));
  t.first.norm = "operator_norm";
  t.attention.names.query_norm = "self_attn.q_layernorm";
  t.attention.names.key_norm = "self_attn.k_layernorm";
  t.attention.names.out = "self_attn.out_proj";
  t.attention.qkv_bias = t.attention.out_bias = t.mlp.bias = false;
  t.attention.dropout = 0;
  t.second.norm = "ffn_norm";
  t.mlp.names = {.gate = "feed_forward.w1", .up = "feed_forward.w3", .down = "feed_forward.w2"};
  t.mlp.intermediate = read_intermediate(config);
  t.mlp.activation = Activation::Silu;

  const auto convolution = std::make_shared<GatedConvolutionSpec>();
  convolution->channels = a.hidden;
  convolution->taps = config.size("conv_L_cache", limit::kTaps, 3);
  convolution->bias = config.flag("conv_bias", false);
  const std::vector<double> attending = config.numbers("full_attn_idxs");
  const auto convolves = read_layer_types(config, a.layers, "conv", [&](int64_t i) {
    return config.has("full_attn_idxs") &&
           std::ranges::count(attending, static_cast<double>(i)) == 0;
  });
  return t.assemble([&](Transformer::Layer& layer) {
    if (convolves[index_of(layer.index)]) layer.sublayers.front().mixer = convolution;
  });
}

const RegisteredFamily kLfm2({"lfm2", "Lfm2ForCausalLM", describe});

}  // namespace
}  // namespace trimtab
