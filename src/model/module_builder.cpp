#include "model/module_builder.h"

#include <cmath>
#include <tuple>
#include <utility>

#include "core/text.h"
#include "trimtab/error.h"

namespace trimtab {
namespace {

using Kind = Initialiser::Kind;

Parameter vector(Span span, int64_t length, float value, bool partial) {
  return {.shape = {length},
          .decays = false,
          .initialiser = {Kind::Constant, value},
          .cols = span,
          .partial = partial};
}

bool stored_alike(const Model& model, const Fused& first, const Fused& second) {
  const auto traits = [&](const Fused& fused) {
    const Parameter& parameter = model.parameter(fused.front());
    return std::tuple(parameter.adapter, parameter.copies, parameter.packed.has_value());
  };
  return traits(first) == traits(second);
}

}  // namespace

ModuleBuilder::ModuleBuilder(Model& model, const ModelSettings& settings)
    : model_(model), a_(model.architecture), settings_(settings), list_(model, settings) {
  for (const LoraTarget& target : settings.lora) unclaimed_.emplace(target.module, target);
}

Parameter ModuleBuilder::matrix(Span rows, Span cols, Content content) const {
  return {.shape = {rows.total, cols.total},
          .content = content,
          .initialiser = {Kind::Normal, a_.initializer_range},
          .rows = rows,
          .cols = cols,
          .partial = true};
}

WordTable ModuleBuilder::word_table(const std::string& module, int64_t width) {
  const int ranks = tensor_ranks();
  const int64_t most = a_.vocabulary / ranks;
  int64_t slices = model_.partition.vocabulary_slices;
  if (slices < 1 || slices > most) {
    throw InputError(cat("vocabulary_slices is ", slices, ", but the vocabulary has ", most,
                         ranks > 1 ? " words a rank" : " words", "; give a number from 1 to that"));
  }
  // A wider table gets slices of the same size.
  if (slices > 1) slices = std::min(most, slices * ceil_div(width, a_.hidden));
  const bool has_tokens = std::ranges::count(settings_.token_modules, module) > 0;
  WordTable table;
  for (int64_t i = 0; i < slices; ++i, end_block()) {
    const Cut slice = Cut::of(ceil_div(a_.vocabulary, ranks), slices, i);
    table.slices.push_back(
        list_.weight(module, matrix({a_.vocabulary, ranks, 0, slice.first, slice.count}, {width},
                                    has_tokens ? Content::OtherWords : Content::Base)));
  }
  if (!has_tokens) return table;

  const Span tokens{std::ssize(model_.trained_tokens)};
  Parameter rows = matrix(tokens, {a_.hidden}, Content::TokenRows);
  rows.base_name = a_.names.in_files(module) + ".weight";
  Parameter places = matrix(cut(a_.vocabulary), tokens, Content::TokenPlaces);
  places.name = module + ".token_places";
  table.lora = {module,
                list_.of_adapter(module + ".token_adapter.trainable_tokens_delta", rows),
                {list_.constant(places)}};
  end_block();
  return table;
}

ParameterId ModuleBuilder::position_table(const std::string& module) {
  const ParameterId table = list_.weight(module, matrix(cut(a_.positions), {a_.hidden}));
  end_block();
  return table;
}

ParameterId ModuleBuilder::score() {
  Parameter row = matrix({1}, {a_.hidden});
  row.initialiser.kind = Kind::TorchNormal;
  return list_.weight(kScoreModule, row);
}

Norm ModuleBuilder::norm(const std::string& module, bool partial) {
  Norm norm{list_.weight(module, vector({a_.hidden}, a_.hidden, 1 - a_.norm_offset, partial))};
  if (a_.layer_norm) norm.bias = {list_.bias(module, vector({a_.hidden}, a_.hidden, 0, partial))};
  return norm;
}

Sublayer ModuleBuilder::sublayer(const SublayerSpec& spec, const std::string& prefix) {
  const auto named = [&](const std::string& name) -> std::optional<Norm> {
    if (name.empty()) return {};
    return norm(prefix + name, /*partial=*/model_.partition.sequence_parallel);
  };
  return {named(spec.norm), spec.mixer->build(*this, prefix), spec.parallel, named(spec.post_norm),
          spec.scale};
}

LinearModule ModuleBuilder::in_runs(std::string name, const std::vector<int64_t>& runs) const {
  LinearModule module{std::move(name), {}};
  int64_t first = 0;
  for (const int64_t run : runs) {
    module.outputs.push_back({run, tensor_ranks(), first});
    first += run;
  }
  if (tensor_ranks() == 1) module.outputs = {{first}};
  return module;
}

HeadNorm ModuleBuilder::head_norm(const std::string& module, int64_t head_dim, float offset) {
  return {head_dim,
          a_.norm_epsilon,
          offset,
          {list_.weight(module, vector({head_dim}, head_dim, 1 - offset, /*partial=*/true))}};
}

Fused ModuleBuilder::filters(const std::string& module, const std::vector<int64_t>& runs,
                             int64_t taps) {
  const LinearModule channels = in_runs(module, runs);
  Fused all;
  for (const Span& run : channels.outputs) {
    all.push_back(list_.weight(module, {.shape = {channels.all_outputs(), 1, taps},
                                        .initialiser = {Kind::Normal, a_.initializer_range},
                                        .cols = {run.total * taps, run.parts, run.first * taps}}));
  }
  return all;
}

ParameterId ModuleBuilder::cut_vector(const std::string& module, const std::string& tensor,
                                      int64_t length, Initialiser initialiser) {
  const Parameter parameter{.shape = {length}, .initialiser = initialiser, .cols = cut(length)};
  return tensor.ends_with("bias") ? list_.bias(module, parameter, tensor)
                                  : list_.weight(module, parameter, tensor);
}

ParameterId ModuleBuilder::factors(const std::string& module, const std::string& tensor,
                                   int64_t length) {
  Parameter parameter = vector({length}, length, 1, /*partial=*/true);
  parameter.decays = true;
  return list_.weight(module, parameter, tensor);
}

ParameterId ModuleBuilder::buffer(const std::string& name, int64_t length, float value) {
  return list_.constant({.name = name,
                         .base_name = a_.names.in_files(name),
                         .shape = {length},
                         .content = Content::Buffer,
                         .initialiser = {Kind::Constant, value},
                         .cols = {length}});
}

DropoutAttrs ModuleBuilder::dropout(float probability, int64_t channels) {
  const std::uint32_t next = base_channels_ + static_cast<std::uint32_t>(channels);
  return {settings_.dropout ? probability : 0, std::exchange(base_channels_, next)};
}

Linear ModuleBuilder::from_stream(std::string name, const std::vector<LinearModule>& modules,
                                  bool bias) {
  return linear(std::move(name), modules, {a_.hidden}, bias);
}

Linear ModuleBuilder::to_stream(std::string name, const std::string& module, Span inputs,
                                bool bias) {
  Linear out = linear(std::move(name), {{module, {Span{a_.hidden}}}}, inputs, bias);
  out.dropout = dropout(a_.residual_dropout, a_.hidden);
  return out;
}

/// Adds to the last projection, if one matmul can do both.
void ModuleBuilder::append(Linear& linear, const Projection& next) const {
  Projection* last = linear.projections.empty() ? nullptr : &linear.projections.back();
  if (last != nullptr && !a_.transposed && stored_alike(model_, last->weight, next.weight) &&
      (next.bias.empty() || stored_alike(model_, last->bias, next.bias))) {
    last->weight.push_back(next.weight[0]);
    last->bias.insert(last->bias.end(), next.bias.begin(), next.bias.end());
    last->outputs += next.outputs;
  } else {
    linear.projections.push_back(next);
  }
  linear.outputs += next.outputs;
}

Linear ModuleBuilder::linear(std::string name, const std::vector<LinearModule>& modules,
                             Span inputs, bool bias) {
  Linear linear{.name = std::move(name), .partial = inputs.parts > 1};
  std::vector<int64_t> first_outputs;
  std::vector<Fused> weights;
  for (const LinearModule& module : modules) {
    first_outputs.push_back(linear.outputs);
    weights.emplace_back();
    for (const Span& outputs : module.outputs) {
      Parameter weight = a_.transposed ? matrix(inputs, outputs) : matrix(outputs, inputs);
      weight.shape[a_.transposed ? 1 : 0] = module.all_outputs();
      const ParameterId id = module.exact ? list_.weight(module.name, weight)
                                          : list_.linear_weight(module.name, weight);
      weights.back().push_back(id);
      Projection next{{id}, {}, linear.outputs, outputs.size};
      if (bias) {
        next.bias = {
            list_.bias(module.name, vector(outputs, module.all_outputs(), 0, !linear.partial))};
      }
      append(linear, next);
    }
  }
  for (std::size_t i = 0; i < modules.size(); ++i) {
    if (auto lora = adapter(modules[i], inputs, first_outputs[i])) {
      if (settings_.dora) add_magnitudes(*lora, modules[i], weights[i]);
      linear.loras.push_back(*lora);
      model_.layer_loras.push_back(*lora);
    }
  }
  return linear;
}

void ModuleBuilder::add_magnitudes(Lora& lora, const LinearModule& module, const Fused& weight) {
  lora.weight = weight;
  for (const Span& outputs : module.outputs) {
    Parameter lengths{.name = module.name + ".squares",
                      .base_name = model_.parameter(weight.front()).base_name,
                      .shape = {module.all_outputs()},
                      .content = Content::Squares,
                      .cols = outputs};
    lora.squares.push_back(list_.constant(lengths));
    lengths.content = Content::Magnitude;
    lengths.partial = true;
    lora.magnitude.push_back(list_.of_adapter(module.name + ".lora_magnitude_vector", lengths));
  }
}

std::optional<LoraTarget> ModuleBuilder::claim(const std::string& name) {
  const auto claimed = unclaimed_.extract(name);
  if (!claimed) return {};
  if (claimed.mapped().rank < 1)
    throw InputError(cat("the LoRA rank of ", name, " must be positive"));
  return claimed.mapped();
}

std::optional<Lora> ModuleBuilder::adapter(const LinearModule& module, Span inputs,
                                           int64_t first_output) {
  const std::string known_as = module.bare ? module.name + ".weight" : module.name;
  (module.bare ? model_.linear_parameters : model_.linear_modules).push_back(known_as);
  const std::uint32_t first_channel = lora_channels_;
  lora_channels_ += static_cast<std::uint32_t>(inputs.total);
  const std::optional<LoraTarget> claimed = claim(known_as);
  if (!claimed) return {};
  const LoraTarget& target = *claimed;

  Parameter a = matrix({target.rank}, inputs, Content::LoraFactor);
  a.initialiser = {Kind::Uniform, 1 / std::sqrt(static_cast<float>(inputs.total))};
  Lora lora{.module = module.name,
            .a = list_.of_adapter(module.name + ".lora_A.weight", a),
            .first_output = first_output,
            .scale = target.scale,
            .dropout = settings_.dropout ? settings_.lora_dropout : 0,
            .first_dropout_channel = first_channel};
  for (const Span& outputs : module.outputs) {
    Parameter b = matrix(outputs, {target.rank}, Content::LoraFactor);
    b.shape.front() = module.all_outputs();
    b.initialiser = {};
    lora.b.push_back(list_.of_adapter(module.name + ".lora_B.weight", b));
  }
  return lora;
}

void ModuleBuilder::check_lora_targets() const {
  if (!unclaimed_.empty())
    throw InputError(cat("the model has no linear layer named ", unclaimed_.begin()->first));
}

}  // namespace trimtab
