#include "model/model.h"

#include <cmath>
#include <map>
#include <utility>

#include "core/text.h"
#include "trimtab/error.h"

namespace trimtab {
namespace {

using Kind = Initialiser::Kind;

struct Module {
  std::string name;
  int64_t outputs;
};

class ModelBuilder {
 public:
  ModelBuilder(const ModelSettings& settings, int64_t slices)
      : full_(settings.lora.empty()), frozen_(settings.frozen), slices_(slices) {
    for (const LoraTarget& target : settings.lora) unclaimed_.emplace(target.module, target);
    model_.architecture = read_architecture(settings.config);
    model_.architecture.tied_head &= !settings.untie_head;
    model_.lora_dropout = settings.lora_dropout;
  }

  Model build() && {
    const Architecture& a = model_.architecture;
    model_.embedding = vocabulary_matrix(a.names.embedding);
    for (int64_t i = 0; i < a.layers; ++i) {
      model_.layers.push_back(layer(cat(a.names.layers, ".", i, ".")));
      ++block_;
    }
    model_.final_norm = norm(a.names.final_norm);
    model_.head.name = a.names.head;
    model_.head.weight = a.tied_head ? model_.embedding : vocabulary_matrix(a.names.head);
    add_adapters(model_.head, {{a.names.head, a.vocabulary}}, a.hidden);
    if (!unclaimed_.empty()) {
      throw InputError(cat("the model has no linear layer named ", unclaimed_.begin()->first));
    }
    return std::move(model_);
  }

 private:
  ParameterId add(std::string name, std::vector<int64_t> shape, Initialiser initialiser,
                  bool adapter = false) {
    const int64_t rows = shape.size() == 2 ? shape.front() : 1;
    model_.parameters.push_back({std::move(name), std::move(shape), block_, adapter,
                                 (adapter || full_) && !frozen_, initialiser, 0, rows});
    return static_cast<ParameterId>(model_.parameters.size() - 1);
  }

  ParameterId matrix(const std::string& module, int64_t rows, int64_t cols) {
    return add(module + ".weight", {rows, cols},
               {Kind::Normal, model_.architecture.initializer_range});
  }

  std::vector<ParameterId> vocabulary_matrix(const std::string& module) {
    const Architecture& a = model_.architecture;
    if (slices_ < 1 || slices_ > a.vocabulary) {
      throw InputError(cat("vocabulary_slices is ", slices_, ", but the vocabulary has ",
                           a.vocabulary, " words; give a number from 1 to that"));
    }
    std::vector<ParameterId> ids;
    for (int64_t i = 0; i < slices_; ++i, ++block_) {
      ids.push_back(matrix(module, a.vocabulary, a.hidden));
      Parameter& slice = model_.parameters.back();
      slice.first_row = a.vocabulary * i / slices_;
      slice.rows = a.vocabulary * (i + 1) / slices_ - slice.first_row;
    }
    return ids;
  }

  ParameterId norm(const std::string& module) {
    return add(module + ".weight", {model_.architecture.hidden}, {Kind::Constant, 1});
  }

  Linear linear(std::string name, const std::vector<Module>& modules, int64_t inputs, bool bias) {
    Linear linear;
    linear.name = std::move(name);
    for (const Module& module : modules) {
      linear.weight.push_back(matrix(module.name, module.outputs, inputs));
      if (bias) linear.bias.push_back(add(module.name + ".bias", {module.outputs}, {}));
    }
    add_adapters(linear, modules, inputs);
    return linear;
  }

  void add_adapters(Linear& linear, const std::vector<Module>& modules, int64_t inputs) {
    int64_t first_output = 0;
    for (const Module& module : modules) {
      model_.linear_modules.push_back(module.name);
      if (const auto claimed = unclaimed_.extract(module.name)) {
        const LoraTarget& target = claimed.mapped();
        if (target.rank < 1)
          throw InputError(cat("the LoRA rank of ", module.name, " must be positive"));
        const std::string prefix = "base_model.model." + module.name;
        const float bound = 1 / std::sqrt(static_cast<float>(inputs));
        const ParameterId a =
            add(prefix + ".lora_A.weight", {target.rank, inputs}, {Kind::Uniform, bound}, true);
        const ParameterId b =
            add(prefix + ".lora_B.weight", {module.outputs, target.rank}, {}, true);
        linear.loras.push_back({module.name, a, b, first_output, target.scale, dropout_channels_});
      }
      first_output += module.outputs;
      dropout_channels_ += static_cast<std::uint32_t>(inputs);
    }
  }

  DecoderLayer layer(const std::string& prefix) {
    const Architecture& a = model_.architecture;
    const ModuleNames& names = a.names;
    const int64_t q = a.heads * a.head_dim;
    const int64_t kv = a.kv_heads * a.head_dim;
    DecoderLayer layer;
    layer.name = prefix;
    layer.attention_norm = norm(prefix + names.attention_norm);
    layer.qkv =
        linear(prefix + "qkv",
               {{prefix + names.query, q}, {prefix + names.key, kv}, {prefix + names.value, kv}},
               a.hidden, a.qkv_bias);
    layer.attention_out =
        linear(prefix + "attention_out", {{prefix + names.attention_out, a.hidden}}, q,
               a.attention_out_bias);
    layer.mlp_norm = norm(prefix + names.mlp_norm);
    layer.gate_up =
        linear(prefix + "gate_up",
               {{prefix + names.gate, a.intermediate}, {prefix + names.up, a.intermediate}},
               a.hidden, a.mlp_bias);
    layer.down =
        linear(prefix + "down", {{prefix + names.down, a.hidden}}, a.intermediate, a.mlp_bias);
    return layer;
  }

  Model model_;
  std::map<std::string, LoraTarget> unclaimed_;
  bool full_;
  bool frozen_;
  int64_t slices_;
  int block_ = 0;
  std::uint32_t dropout_channels_ = 0;
};

}  // namespace

Model build_model(const ModelSettings& settings, int64_t vocabulary_slices) {
  return ModelBuilder(settings, vocabulary_slices).build();
}

}  // namespace trimtab
