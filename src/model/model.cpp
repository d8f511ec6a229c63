#include "model/model.h"

#include <cmath>
#include <map>
#include <tuple>
#include <utility>

#include "core/text.h"
#include "model/parameter_list.h"
#include "ops/kinds/dropout.h"
#include "trimtab/error.h"

namespace trimtab {
namespace {

using Kind = Initialiser::Kind;

/// A linear module.
struct Module {
  std::string name;
  std::vector<Span> outputs;  ///< Several where a tensor group cuts each by itself.

  [[nodiscard]] int64_t all_outputs() const { return outputs.back().first + outputs.back().total; }
};

class ModelBuilder {
 public:
  ModelBuilder(const ModelSettings& settings, const Partition& partition)
      : settings_(settings), ranks_(partition.tensor_ranks), list_(model_, settings) {
    for (const LoraTarget& target : settings.lora) unclaimed_.emplace(target.module, target);
    a_ = read_architecture(settings.config);
    model_.stored_vocabulary = a_.vocabulary;
    if (settings.vocabulary > 0) a_.vocabulary = settings.vocabulary;
    // PEFT saves a copy of a module, which is no longer tied to the other.
    a_.tied_head &=
        !settings.untie_head && !list_.saves(a_.names.embedding) && !list_.saves(a_.names.head);
    model_.quantisation =
        a_.quantisation == Quantisation::None ? settings.quantisation : a_.quantisation;
    model_.partition = partition;
    model_.partition.sequence_parallel &= ranks_ > 1;
    model_.trained_tokens = settings.trained_tokens;
    if (!a_.divides_among(ranks_))
      throw InputError(cat("the model's heads cannot be divided among ", ranks_, " ranks"));
    for (const int64_t token : settings.trained_tokens) {
      if (token < 0 || token >= a_.vocabulary)
        throw InputError(cat("the trained token ", token, " is outside the vocabulary"));
    }
  }

  Model build() && {
    const ModuleNames& names = a_.names;
    model_.embedding = word_table(names.embedding, names.embedding);
    if (!names.positions.empty()) {
      model_.positions = list_.weight(names.positions, names.positions,
                                      matrix({a_.positions, ranks_}, {a_.hidden}));
      list_.end_block();
    }
    model_.embedding_dropout = dropout(a_.embedding_dropout, a_.hidden);
    for (int64_t i = 0; i < a_.layers; ++i) {
      model_.layers.push_back(layer(i));
      list_.end_block();
    }
    model_.final_norm = norm(names.final_norm, /*partial=*/true);
    model_.head = a_.tied_head ? model_.embedding : word_table(names.head, names.head_in_files);
    if (auto lora = adapter({names.head, {{a_.vocabulary, ranks_}}}, {a_.hidden}, 0)) {
      if (model_.head.lora) {
        throw InputError(cat(names.head, " cannot have both LoRA and trained tokens; take it out ",
                             "of lora_target_modules, or put it in lora_modules_to_save"));
      }
      model_.head.lora = std::move(lora);
    }
    if (!unclaimed_.empty()) {
      throw InputError(cat("the model has no linear layer named ", unclaimed_.begin()->first));
    }
    return std::move(model_);
  }

 private:
  [[nodiscard]] Parameter matrix(Span rows, Span cols, Content content = Content::Base) const {
    return {.shape = {rows.total, cols.total},
            .content = content,
            .initialiser = {Kind::Normal, a_.initializer_range},
            .rows = rows,
            .cols = cols,
            .partial = true};
  }

  static Parameter vector(Span span, int64_t length, float value, bool partial) {
    return {.shape = {length},
            .initialiser = {Kind::Constant, value},
            .cols = span,
            .partial = partial};
  }

  WordTable word_table(const std::string& module, const std::string& files) {
    const int64_t slices = model_.partition.vocabulary_slices;
    if (const int64_t most = a_.vocabulary / ranks_; slices < 1 || slices > most) {
      throw InputError(cat("vocabulary_slices is ", slices, ", but the vocabulary has ", most,
                           ranks_ > 1 ? " words a rank" : " words",
                           "; give a number from 1 to that"));
    }
    const bool has_tokens = std::ranges::count(settings_.token_modules, module) > 0;
    WordTable table;
    for (int64_t i = 0; i < slices; ++i, list_.end_block()) {
      const Cut slice = Cut::of(ceil_div(a_.vocabulary, ranks_), slices, i);
      table.slices.push_back(
          list_.weight(module, files,
                       matrix({a_.vocabulary, ranks_, 0, slice.first, slice.count}, {a_.hidden},
                              has_tokens ? Content::OtherWords : Content::Base)));
    }
    if (!has_tokens) return table;

    const Span tokens{std::ssize(model_.trained_tokens)};
    Parameter rows = matrix(tokens, {a_.hidden}, Content::TokenRows);
    rows.base_name = files + ".weight";
    Parameter places = matrix({a_.vocabulary, ranks_}, tokens, Content::TokenPlaces);
    places.name = module + ".token_places";
    table.lora = {module,
                  list_.of_adapter(module + ".token_adapter.trainable_tokens_delta", rows),
                  {list_.constant(places)}};
    list_.end_block();
    return table;
  }

  Norm norm(const std::string& module, bool partial) {
    Norm norm{list_.weight(module, module, vector({a_.hidden}, a_.hidden, 1, partial))};
    if (a_.layer_norm) norm.bias = {list_.bias(module, vector({a_.hidden}, a_.hidden, 0, partial))};
    return norm;
  }

  DropoutAttrs dropout(float probability, int64_t channels) {
    const std::uint32_t next = base_channels_ + static_cast<std::uint32_t>(channels);
    return {probability, std::exchange(base_channels_, next)};
  }

  [[nodiscard]] bool stored_alike(ParameterId first, ParameterId second) const {
    const auto traits = [&](ParameterId id) {
      const Parameter& parameter = model_.parameter(id);
      return std::tuple(parameter.adapter, parameter.copies, parameter.packed.has_value());
    };
    return traits(first) == traits(second);
  }

  /// Adds to the last projection, if one matmul can do both.
  void append(Linear& linear, const Projection& next) const {
    Projection* last = linear.projections.empty() ? nullptr : &linear.projections.back();
    if (last != nullptr && !a_.transposed && stored_alike(last->weight[0], next.weight[0]) &&
        (next.bias.empty() || stored_alike(last->bias[0], next.bias[0]))) {
      last->weight.push_back(next.weight[0]);
      last->bias.insert(last->bias.end(), next.bias.begin(), next.bias.end());
      last->outputs += next.outputs;
    } else {
      linear.projections.push_back(next);
    }
    linear.outputs += next.outputs;
  }

  Linear linear(std::string name, const std::vector<Module>& modules, Span inputs, bool bias) {
    Linear linear{.name = std::move(name), .partial = inputs.parts > 1};
    std::vector<int64_t> first_outputs;
    for (const Module& module : modules) {
      first_outputs.push_back(linear.outputs);
      for (const Span& outputs : module.outputs) {
        Parameter weight = a_.transposed ? matrix(inputs, outputs) : matrix(outputs, inputs);
        weight.shape[a_.transposed ? 1 : 0] = module.all_outputs();
        Projection next{
            {list_.linear_weight(module.name, weight)}, {}, linear.outputs, outputs.size};
        if (bias) {
          next.bias = {
              list_.bias(module.name, vector(outputs, module.all_outputs(), 0, !linear.partial))};
        }
        append(linear, next);
      }
    }
    for (std::size_t i = 0; i < modules.size(); ++i) {
      if (auto lora = adapter(modules[i], inputs, first_outputs[i]))
        linear.loras.push_back(std::move(*lora));
    }
    return linear;
  }

  std::optional<Lora> adapter(const Module& module, Span inputs, int64_t first_output) {
    model_.linear_modules.push_back(module.name);
    const std::uint32_t first_channel = lora_channels_;
    lora_channels_ += static_cast<std::uint32_t>(inputs.total);
    const auto claimed = unclaimed_.extract(module.name);
    if (!claimed) return {};
    const LoraTarget& target = claimed.mapped();
    if (target.rank < 1)
      throw InputError(cat("the LoRA rank of ", module.name, " must be positive"));

    Parameter a = matrix({target.rank}, inputs, Content::LoraFactor);
    a.initialiser = {Kind::Uniform, 1 / std::sqrt(static_cast<float>(inputs.total))};
    Lora lora{module.name,  list_.of_adapter(module.name + ".lora_A.weight", a),
              {},           first_output,
              target.scale, settings_.lora_dropout,
              first_channel};
    for (const Span& outputs : module.outputs) {
      Parameter b = matrix(outputs, {target.rank}, Content::LoraFactor);
      b.shape.front() = module.all_outputs();
      b.initialiser = {};
      lora.b.push_back(list_.of_adapter(module.name + ".lora_B.weight", b));
    }
    return lora;
  }

  [[nodiscard]] std::vector<Module> qkv_modules(const std::string& prefix) const {
    const ModuleNames& names = a_.names;
    const int64_t q = a_.heads * a_.head_dim;
    if (a_.qkv_form == QkvForm::Separate) {
      const Span kv{a_.kv_heads * a_.head_dim, ranks_ / a_.kv_copies(ranks_)};
      return {{prefix + names.query, {{q, ranks_}}},
              {prefix + names.key, {kv}},
              {prefix + names.value, {kv}}};
    }
    if (a_.qkv_form == QkvForm::ByHead || ranks_ == 1)
      return {{prefix + names.query, {{3 * q, ranks_}}}};
    return {{prefix + names.query, {{q, ranks_, 0}, {q, ranks_, q}, {q, ranks_, 2 * q}}}};
  }

  DecoderLayer layer(int64_t index) {
    const ModuleNames& names = a_.names;
    const std::string prefix = cat(names.layers, ".", index, ".");
    const Span hidden{a_.hidden};
    const Span wide{a_.intermediate, ranks_};
    const bool by_tokens = model_.partition.sequence_parallel;
    DecoderLayer layer{.name = prefix};
    layer.attention_norm = norm(prefix + names.attention_norm, by_tokens);
    layer.block = model_.parameters.back().block;
    layer.qkv = linear(prefix + "qkv", qkv_modules(prefix), hidden, a_.qkv_bias);
    for (const std::string& name : {names.query_norm, names.key_norm}) {
      if (name.empty()) continue;
      layer.head_norms.push_back(
          list_.weight(prefix + name, prefix + name, vector({a_.head_dim}, a_.head_dim, 1, true)));
    }
    if (!a_.windows.empty()) layer.window = a_.windows[static_cast<std::size_t>(index)];
    layer.attention_out =
        linear(prefix + "attention_out", {{prefix + names.attention_out, {hidden}}},
               {a_.heads * a_.head_dim, ranks_}, a_.attention_out_bias);

    layer.mlp_norm = norm(prefix + names.mlp_norm, by_tokens);
    std::vector<Module> widening{{prefix + names.up, {wide}}};
    if (!names.gate.empty()) widening.insert(widening.begin(), {prefix + names.gate, {wide}});
    layer.mlp_in = linear(prefix + "mlp_in", widening, hidden, a_.mlp_bias);
    layer.down = linear(prefix + "down", {{prefix + names.down, {hidden}}}, wide, a_.mlp_bias);

    layer.attention_dropout = dropout(a_.attention_dropout, 2 * a_.heads);
    layer.attention_out.dropout = dropout(a_.residual_dropout, a_.hidden);
    layer.down.dropout = dropout(a_.residual_dropout, a_.hidden);
    return layer;
  }

  const ModelSettings& settings_;
  int ranks_;
  Model model_;
  Architecture& a_ = model_.architecture;
  ParameterList list_;
  std::map<std::string, LoraTarget> unclaimed_;
  // The next channels for the adapters' dropouts, and for those of the model itself.
  std::uint32_t lora_channels_ = 0;
  std::uint32_t base_channels_ = 1U << 31U;
};

}  // namespace

std::vector<const Parameter*> Model::tensors() const {
  std::vector<const Parameter*> firsts;
  for (const Parameter& parameter : parameters) {
    const bool first = parameter.rows.of(0).first == 0 && parameter.cols.of(0).first == 0;
    if (first && parameter.content != Content::TokenPlaces) firsts.push_back(&parameter);
  }
  return firsts;
}

Model build_model(const ModelSettings& settings, const Partition& partition) {
  return ModelBuilder(settings, partition).build();
}

}  // namespace trimtab
