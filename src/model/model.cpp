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
  Span outputs;
};

class ModelBuilder {
 public:
  ModelBuilder(const ModelSettings& settings, const Partition& partition)
      : full_(settings.lora.empty()), frozen_(settings.frozen), ranks_(partition.tensor_ranks) {
    for (const LoraTarget& target : settings.lora) unclaimed_.emplace(target.module, target);
    model_.architecture = read_architecture(settings.config);
    model_.architecture.tied_head &= !settings.untie_head;
    model_.partition = partition;
    model_.partition.sequence_parallel &= ranks_ > 1;
    model_.lora_dropout = settings.lora_dropout;
    if (!model_.architecture.divides_among(ranks_))
      throw InputError(cat("the model's heads cannot be divided among ", ranks_, " ranks"));
  }

  Model build() && {
    const Architecture& a = model_.architecture;
    model_.embedding = vocabulary_matrix(a.names.embedding);
    for (int64_t i = 0; i < a.layers; ++i) {
      model_.layers.push_back(layer(cat(a.names.layers, ".", i, ".")));
      ++block_;
    }
    model_.final_norm = norm(a.names.final_norm, /*partial=*/true);
    model_.head = a.tied_head ? model_.embedding : vocabulary_matrix(a.names.head);
    model_.head_lora = adapter({a.names.head, {a.vocabulary, ranks_}}, {a.hidden}, 0);
    if (!unclaimed_.empty()) {
      throw InputError(cat("the model has no linear layer named ", unclaimed_.begin()->first));
    }
    return std::move(model_);
  }

 private:
  /// What is left to say of it are its name, shape, spans and initialiser.
  ParameterId add(Parameter parameter, bool partial) {
    parameter.block = block_;
    parameter.trainable = (parameter.adapter || full_) && !frozen_;
    parameter.copies = ranks_ / (parameter.rows.parts * parameter.cols.parts);
    parameter.partial = partial && parameter.copies > 1;
    model_.parameters.push_back(std::move(parameter));
    return static_cast<ParameterId>(model_.parameters.size() - 1);
  }

  ParameterId matrix(std::string name, Span rows, Span cols, Initialiser initialiser,
                     bool adapter = false) {
    return add({.name = std::move(name),
                .shape = {rows.total, cols.total},
                .adapter = adapter,
                .initialiser = initialiser,
                .rows = rows,
                .cols = cols},
               /*partial=*/true);
  }

  ParameterId weight(const std::string& module, Span rows, Span cols) {
    return matrix(module + ".weight", rows, cols,
                  {Kind::Normal, model_.architecture.initializer_range});
  }

  ParameterId vector(std::string name, Span span, float value, bool partial) {
    return add({.name = std::move(name),
                .shape = {span.total},
                .initialiser = {Kind::Constant, value},
                .cols = span},
               partial);
  }

  std::vector<ParameterId> vocabulary_matrix(const std::string& module) {
    const Architecture& a = model_.architecture;
    const int64_t slices = model_.partition.vocabulary_slices;
    if (const int64_t most = a.vocabulary / ranks_; slices < 1 || slices > most) {
      throw InputError(cat("vocabulary_slices is ", slices, ", but the vocabulary has ", most,
                           ranks_ > 1 ? " words a rank" : " words",
                           "; give a number from 1 to that"));
    }
    std::vector<ParameterId> ids;
    for (int64_t i = 0; i < slices; ++i, ++block_) {
      const Cut slice = Cut::of(ceil_div(a.vocabulary, ranks_), slices, i);
      ids.push_back(weight(module, {a.vocabulary, ranks_, slice.first, slice.count}, {a.hidden}));
    }
    return ids;
  }

  ParameterId norm(const std::string& module, bool partial) {
    return vector(module + ".weight", {model_.architecture.hidden}, 1, partial);
  }

  Linear linear(std::string name, const std::vector<Module>& modules, Span inputs, bool bias) {
    Linear linear{.name = std::move(name), .partial = inputs.parts > 1};
    int parts = 0;
    for (const Module& module : modules) {
      if (std::exchange(parts, module.outputs.parts) != module.outputs.parts)
        linear.projections.push_back({.first_output = linear.outputs});
      Projection& projection = linear.projections.back();
      projection.weight.push_back(weight(module.name, module.outputs, inputs));
      if (bias)
        projection.bias.push_back(
            vector(module.name + ".bias", module.outputs, 0, !linear.partial));
      linear.outputs += module.outputs.size;
    }
    int64_t first_output = 0;
    for (const Module& module : modules) {
      if (auto lora = adapter(module, inputs, first_output))
        linear.loras.push_back(std::move(*lora));
      first_output += module.outputs.size;
    }
    return linear;
  }

  std::optional<Lora> adapter(const Module& module, Span inputs, int64_t first_output) {
    model_.linear_modules.push_back(module.name);
    const std::uint32_t first_channel = dropout_channels_;
    dropout_channels_ += static_cast<std::uint32_t>(inputs.total);
    const auto claimed = unclaimed_.extract(module.name);
    if (!claimed) return {};
    const LoraTarget& target = claimed.mapped();
    if (target.rank < 1)
      throw InputError(cat("the LoRA rank of ", module.name, " must be positive"));
    const std::string prefix = "base_model.model." + module.name;
    const float bound = 1 / std::sqrt(static_cast<float>(inputs.total));
    const ParameterId a =
        matrix(prefix + ".lora_A.weight", {target.rank}, inputs, {Kind::Uniform, bound}, true);
    const ParameterId b =
        matrix(prefix + ".lora_B.weight", module.outputs, {target.rank}, {}, true);
    return Lora{module.name, a, b, first_output, target.scale, first_channel};
  }

  DecoderLayer layer(const std::string& prefix) {
    const Architecture& a = model_.architecture;
    const ModuleNames& names = a.names;
    const Span hidden{a.hidden};
    const Span q{a.heads * a.head_dim, ranks_};
    const Span kv{a.kv_heads * a.head_dim, ranks_ / a.kv_copies(ranks_)};
    const Span wide{a.intermediate, ranks_};
    const bool by_tokens = model_.partition.sequence_parallel;
    DecoderLayer layer;
    layer.name = prefix;
    layer.attention_norm = norm(prefix + names.attention_norm, by_tokens);
    layer.qkv =
        linear(prefix + "qkv",
               {{prefix + names.query, q}, {prefix + names.key, kv}, {prefix + names.value, kv}},
               hidden, a.qkv_bias);
    layer.attention_out = linear(prefix + "attention_out", {{prefix + names.attention_out, hidden}},
                                 q, a.attention_out_bias);
    layer.mlp_norm = norm(prefix + names.mlp_norm, by_tokens);
    layer.gate_up =
        linear(prefix + "gate_up", {{prefix + names.gate, wide}, {prefix + names.up, wide}}, hidden,
               a.mlp_bias);
    layer.down = linear(prefix + "down", {{prefix + names.down, hidden}}, wide, a.mlp_bias);
    return layer;
  }

  Model model_;
  std::map<std::string, LoraTarget> unclaimed_;
  bool full_;
  bool frozen_;
  int ranks_;
  int block_ = 0;
  std::uint32_t dropout_channels_ = 0;
};

}  // namespace

std::vector<const Parameter*> Model::tensors() const {
  std::vector<const Parameter*> firsts;
  for (const Parameter& parameter : parameters) {
    if (parameter.rows.skipped == 0) firsts.push_back(&parameter);
  }
  return firsts;
}

Model build_model(const ModelSettings& settings, const Partition& partition) {
  return ModelBuilder(settings, partition).build();
}

}  // namespace trimtab
