#include <charconv>
#include <utility>

#include "core/text.h"
#include "model/families/common.h"
#include "model/families/expert_config.h"
#include "model/families/transformer.h"
#include "model/family.h"
#include "model/layer_inputs.h"
#include "model/mixers/branches.h"

namespace trimtab {
namespace {

constexpr const char* kDefaults = R"({"vocab_size": 262144, "hidden_size": 2304,
  "intermediate_size": 9216, "num_hidden_layers": 30, "num_attention_heads": 8,
  "num_key_value_heads": 4, "head_dim": 256, "pad_token_id": 0, "tie_word_embeddings": true,
  "sliding_window": 512, "rope_parameters": {"sliding_attention": {}, "full_attention":
  {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1000000}}})";

/// The heads of the layers without a window are of another size, which newer configs give by layer.
void read_heads(const ConfigReader& config, int64_t index, AttentionSpec& attention) {
  if (!config.mentions("per_layer_config")) {
    if (attention.window > 0) return;
    attention.head_dim = config.size("global_head_dim", limit::kHeadDim, 512);
    if (attention.names.value.empty() && config.has("num_global_key_value_heads"))
      attention.kv_heads =
          read_kv_heads(config, attention.heads, attention.kv_heads, "num_global_key_value_heads");
    return;
  }
  const ConfigReader by_layer = config.object("per_layer_config");
  for (const std::string& number : by_layer.keys()) {
    int64_t layer = -1;
    std::from_chars(number.data(), number.data() + number.size(), layer);
    if (layer < 0) by_layer.reject(number, "expected the number of a layer");
    if (layer != index) continue;
    const ConfigReader own = by_layer.object(number);
    for (const std::string& key : own.keys()) {
      if (key != "head_dim" && key != "num_key_value_heads")
        own.reject(key, "only head_dim and num_key_value_heads may differ from layer to layer");
    }
    attention.head_dim = own.size("head_dim", limit::kHeadDim, attention.head_dim);
    attention.kv_heads = read_kv_heads(own, attention.heads, attention.kv_heads);
  }
}

int64_t read_layer_input_width(const ConfigReader& config, const Architecture& a) {
  const char* key = "hidden_size_per_layer_input";
  if (config.mentions(key) && config.integer(key, 0) == 0) return 0;
  if (config.integer("vocab_size_per_layer_input", 262144) != a.vocabulary)
    config.reject("vocab_size_per_layer_input", cat("it must be vocab_size, ", a.vocabulary));
  return config.size(
      key, std::min(limit::kHidden, limit::kTableWeights / (a.vocabulary * a.layers)), 256);
}

/// Each of the last layers takes the keys and values of the last one before them that has its type.
std::vector<Sharing> read_sharing(const ConfigReader& config, const std::vector<int64_t>& windows) {
  const char* key = "num_kv_shared_layers";
  const int64_t taking = config.integer(key, 0) == 0 ? 0 : config.size(key, std::ssize(windows));
  std::vector<Sharing> sharing(windows.size(), Sharing::None);
  for (auto window = windows.rbegin(); window != windows.rbegin() + taking; ++window) {
    const auto giver = std::find(windows.rbegin() + taking, windows.rend(), *window);
    if (giver == windows.rend())
      config.reject(key, "a layer of each type has to come before those");
    sharing.rbegin()[giver - windows.rbegin()] = Sharing::Gives;
    sharing.rbegin()[window - windows.rbegin()] = Sharing::Takes;
  }
  return sharing;
}

/// None unless the config asks for them.
std::shared_ptr<ExpertsSpec> read_gemma_experts(const ConfigReader& config, Transformer& t) {
  if (!config.flag("enable_moe_block", false)) return {};
  auto experts = std::make_shared<ExpertsSpec>(
      read_experts(config, t.model, t.mlp.activation, {.top_k = "top_k_experts"}));
  experts->module = "experts";
  experts->norm = "pre_feedforward_layernorm_2";
  experts->router.module = "router";
  experts->router.scaled = true;
  t.model.experts.balance = 0;  // it has none in Transformers
  return experts;
}

/// The experts stand beside the MLP.
void add_experts(Transformer::Layer& layer, const std::shared_ptr<ExpertsSpec>& experts) {
  SublayerSpec& second = layer.sublayers[1];
  const auto both = std::make_shared<BranchesSpec>();
  both->branches = {{.norm = std::exchange(second.norm, ""),
                     .mixer = std::make_shared<MlpSpec>(layer.mlp),
                     .post_norm = "post_feedforward_layernorm_1"},
                    {.mixer = experts, .post_norm = "post_feedforward_layernorm_2"}};
  second.mixer = both;
}

Architecture describe(const ConfigReader& given) {
  require_text_type(given, "gemma4_text");
  const ConfigReader config = given.over(kDefaults);
  if (config.text("use_bidirectional_attention", "vision") != "vision")
    config.reject("use_bidirectional_attention", "attention on text is always causal");
  if (config.has("rope_scaling")) config.reject("rope_scaling", "give it in rope_parameters");
  Transformer t = read_gemma(config);
  Architecture& a = t.model;
  a.names.layer_scalar = "layer_scalar";
  a.layer_input_width = read_layer_input_width(config, a);
  t.attention.names.query_norm = "self_attn.q_norm";
  t.attention.names.key_norm = "self_attn.k_norm";
  t.attention.norms_values = true;
  t.attention.scale = 1;
  t.set_windows(config, read_window(config), [](int64_t i) { return (i + 1) % 6 != 0; });
  t.windows.back() = 0;  // as in Transformers, whatever the config says

  const std::vector<Sharing> sharing = read_sharing(config, t.windows);
  for (std::size_t i = 0; i < sharing.size(); ++i) {
    // The published files have these, though no layer reads them.
    for (const char* module : {"k_proj.", "v_proj.", "k_norm."}) {
      if (sharing[i] == Sharing::Takes)
        a.unchanged.push_back(cat(".layers.", i, ".self_attn.", module));
    }
  }
  const std::shared_ptr<ExpertsSpec> experts = read_gemma_experts(config, t);
  std::array<std::pair<int64_t, int64_t>, 2> shared_sizes;
  return t.assemble([&](Transformer::Layer& layer) {
    AttentionSpec& attention = layer.attention;
    const bool slides = attention.window > 0;
    if (!slides && config.flag("attention_k_eq_v", false)) attention.names.value.clear();
    read_heads(config, layer.index, attention);
    attention.rope = read_rope_by_type(config, slides, attention.head_dim, {});
    attention.sharing = sharing[index_of(layer.index)];
    attention.shared_as = slides ? 1 : 0;
    const std::pair sizes{attention.kv_heads, attention.head_dim};
    if (attention.sharing == Sharing::Gives) shared_sizes.at(slides ? 1 : 0) = sizes;
    if (attention.sharing == Sharing::Takes) {
      if (sizes != shared_sizes.at(slides ? 1 : 0))
        config.reject("per_layer_config", "layers that share keys must have the same heads");
      if (config.flag("use_double_wide_mlp", false)) layer.mlp.intermediate *= 2;
    }
    if (experts) add_experts(layer, experts);
    if (a.layer_input_width == 0) return;
    const auto input = std::make_shared<LayerInputSpec>();
    input->layer = layer.index;
    input->width = a.layer_input_width;
    input->activation = t.mlp.activation;
    layer.sublayers.push_back({.mixer = input, .post_norm = "post_per_layer_input_norm"});
  });
}

const RegisteredFamily kText({.model_type = "gemma4_text",
                              .transformers_class = "Gemma4ForCausalLM",
                              .describe = describe,
                              .reads_per_layer_config = true});
const RegisteredFamily kWithTowers({.model_type = "gemma4",
                                    .transformers_class = "Gemma4ForConditionalGeneration",
                                    .describe = describe,
                                    .multimodal = Multimodal{.tied_head = true},
                                    .reads_per_layer_config = true});

}  // namespace
}  // namespace trimtab
