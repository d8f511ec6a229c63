#include "model/model.h"

#include <utility>

#include "core/text.h"
#include "model/layer_inputs.h"
#include "model/module_builder.h"
#include "trimtab/error.h"

namespace trimtab {
namespace {

/// The config's architecture as the settings change it, with no parameters yet.
Model empty_model(const ModelSettings& settings, const Partition& partition) {
  Model model{.architecture = read_architecture(settings.config),
              .trained_tokens = settings.trained_tokens,
              .partition = partition};
  Architecture& a = model.architecture;
  model.stored_vocabulary = a.vocabulary;
  if (settings.vocabulary > 0) a.vocabulary = settings.vocabulary;
  if (a.layer_input_width > 0 && a.vocabulary != model.stored_vocabulary) {
    throw InputError(
        "the vocabulary of a model with per-layer embeddings cannot be resized; use tokens that "
        "it has, such as its unused ones, in place of additional_special_tokens");
  }
  // PEFT saves a copy of a module, which is no longer tied to the other.
  a.tied_head &= !settings.untie_head && !saves_whole(settings, a.names.embedding) &&
                 !saves_whole(settings, a.names.head);
  a.scores |= settings.scores;
  a.tied_head |= a.scores;
  model.quantisation =
      a.quantisation == Quantisation::None ? settings.quantisation : a.quantisation;
  const int ranks = partition.tensor_ranks;
  model.partition.sequence_parallel &= ranks > 1;
  if (!a.divides_among(ranks))
    throw InputError(cat("the model's heads cannot be divided among ", ranks, " ranks"));
  if (a.experts.count % (int64_t{ranks} * partition.expert_ranks) != 0) {
    throw InputError(cat("the model's ", a.experts.count, " experts cannot be divided among ",
                         ranks * partition.expert_ranks, " ranks"));
  }
  if (const float given = settings.balance.value_or(0); given > 0 && !a.experts.balance) {
    throw InputError(cat("router_aux_loss_coef is ", given, ", but this model has no ",
                         a.experts.count > 0 ? "balancing loss" : "experts", "; leave it out"));
  }
  if (settings.balance && a.experts.balance) a.experts.balance = settings.balance;
  for (const int64_t token : settings.trained_tokens) {
    if (token < 0 || token >= a.vocabulary)
      throw InputError(cat("the trained token ", token, " is outside the vocabulary"));
  }
  return model;
}

void add_layer(Model& model, ModuleBuilder& modules, const LayerSpec& specs) {
  const std::string prefix = cat(model.architecture.names.layers, ".", model.layers.size(), ".");
  DecoderLayer& layer = model.layers.emplace_back();
  for (const SublayerSpec& spec : specs) layer.sublayers.push_back(modules.sublayer(spec, prefix));
  if (const std::string& name = model.architecture.names.layer_scalar; !name.empty())
    layer.scalar = {modules.buffer(prefix + name, 1, 1)};
  layer.block = modules.block();
  modules.end_block();
}

void add_head(Model& model, ModuleBuilder& modules, bool dora) {
  const Architecture& a = model.architecture;
  const std::string& name = a.names.head;
  model.final_norm = modules.norm(a.names.final_norm, /*partial=*/true);
  model.head = a.tied_head ? model.embedding : modules.word_table(name, a.hidden);
  auto lora = modules.adapter({name, {modules.cut(a.vocabulary)}}, {a.hidden}, 0);
  if (a.scores) model.score = {modules.score()};
  if (!lora) return;
  if (a.scores) throw InputError(cat("a reward model has no ", name, " for LoRA to target"));
  if (dora)
    throw InputError(
        cat("use_dora cannot adapt ", name,
            "; take it out of lora_target_modules, or put it in lora_modules_to_save"));
  if (model.head.lora) {
    throw InputError(cat(name, " cannot have both LoRA and trained tokens; take it out ",
                         "of lora_target_modules, or put it in lora_modules_to_save"));
  }
  model.head.lora = std::move(lora);
}

}  // namespace

std::vector<const Parameter*> Model::tensors() const {
  std::vector<const Parameter*> firsts;
  for (const Parameter& parameter : parameters) {
    const bool first = parameter.rows.of(0).first == 0 && parameter.cols.of(0).first == 0;
    if (first && parameter.content < Content::TokenPlaces) firsts.push_back(&parameter);
  }
  return firsts;
}

Model build_model(const ModelSettings& settings, const Partition& partition) {
  Model model = empty_model(settings, partition);
  const Architecture& a = model.architecture;
  ModuleBuilder modules(model, settings);
  model.embedding = modules.word_table(a.names.embedding, a.hidden);
  if (!a.names.positions.empty()) model.positions = modules.position_table(a.names.positions);
  model.embedding_noise = settings.noise * (a.scales_noise ? a.embedding_scale : 1);
  model.embedding_dropout = modules.dropout(a.embedding_dropout, a.hidden);
  if (a.layer_input_width > 0) model.layer_inputs = build_layer_inputs(modules, a);
  for (const LayerSpec& layer : a.layer_specs) add_layer(model, modules, layer);
  add_head(model, modules, settings.dora);
  modules.check_lora_targets();
  std::erase_if(model.architecture.default_lora_targets, [&](const std::string& target) {
    return std::ranges::none_of(model.linear_modules, [&](const std::string& module) {
      return module.ends_with("." + target);
    });
  });
  return model;
}

}  // namespace trimtab
