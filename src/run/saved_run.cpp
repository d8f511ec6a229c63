#include "run/saved_run.h"

#include "core/text.h"
#include "pretrained/identity.h"

namespace trimtab {
namespace {

Path checked(const Path& path) {
  if (!is_folder(path))
    throw InputError(cat("there is no checkpoint ", path.string(), "; name a checkpoint-N folder"));
  if (is_present(path / "training_config.json") || is_present(path / "trainer_state.json")) {
    throw InputError(cat(path.string(), " is not a checkpoint that trimtab wrote; name a ",
                         "checkpoint-N folder in a run's output_dir"));
  }
  return path;
}

void require_equal(const Facts& facts, const Facts& recorded, const Path& path,
                   const char* advice) {
  if (const auto found = difference(facts, recorded)) {
    throw InputError(cat(found->name, " is ", found->ours, ", but ", path.string(),
                         " was trained with ", found->theirs, "; ", advice));
  }
}

Json recipe_in(const Json& settings) {
  Json recipe;
  for (const char* name : {"learning_rate",
                           "lr_scheduler_type",
                           "warmup_steps",
                           "max_steps",
                           "num_train_epochs",
                           "weight_decay",
                           "adam_beta1",
                           "adam_beta2",
                           "adam_epsilon",
                           "max_grad_norm",
                           "lora_dropout",
                           "router_aux_loss_coef",
                           "bf16",
                           "fp16",
                           "dtype",
                           "beta",
                           "loss_type",
                           "loss_weights",
                           "label_smoothing",
                           "f_divergence_type",
                           "f_alpha_divergence_coef",
                           "discopop_tau",
                           "desirable_weight",
                           "undesirable_weight",
                           "center_rewards_coefficient"})
    recipe[name] = field(settings, name);
  for (const char* key : {"optimizer", "scheduler"})
    recipe[cat("DeepSpeed's ", key)] = field(field(settings, "deepspeed"), key);
  return recipe;
}

}  // namespace

SavedRun::SavedRun(const Path& path)
    : path_(checked(path)), state_(path), job_(field(read_json(path / kManifestName), "run")) {
  for (const char* name : {"model", "adapter", "data", "eval_data", "settings"}) {
    if (!part(name).is_object())
      throw DamagedCheckpoint(cat((path / kManifestName).string(), " does not describe its job"));
  }
}

void SavedRun::require_same(std::string_view name, const Facts& facts, const char* advice) const {
  require_equal(facts, part(name), path_, advice);
}

void SavedRun::require_same_model(Pretrained& model, const Facts& facts) const {
  const Facts ours = is_of_first_release() ? sampled_identity_of(model) : facts;
  const Facts& recorded = part("model");
  const bool by_config = has_config(facts) && has_config(recorded);
  require_equal(by_config ? ours : without_config(ours),
                by_config ? recorded : without_config(recorded), path_,
                "resume with the same model");
}

Json SavedRun::choices(const JobRequest& request, int64_t longest_row) const {
  const Json site = request.site_settings();
  for (const auto& [name, now] : site.items()) {
    // A setting that is newer than the checkpoint, or was unused, was at its default.
    const Json& before = field(part("settings"), name);
    const bool usual = now.is_boolean() ? now == false : now == 1;
    if (before.is_null() ? !(now.is_null() || usual) : before != now) return {};
  }
  LayoutSettings plain{1, 1, false, 0, Offload::None, Offload::None, Offload::None};
  plain.context_ranks = 1;
  const Json given = request.layout.to_json();
  LayoutSettings before =
      LayoutSettings::of(merged(plain.to_json(), LayoutSettings::of(part("settings")).to_json()));
  if (before.tensor_ranks == 1)
    before.sequence_parallel = request.layout.sequence_parallel.value_or(false);
  Json choices = before.to_json();
  for (const std::string& name : plain.fixed()) {
    if (given.contains(name) && field(given, name) != field(choices, name)) return {};
  }
  const bool tiles = before.micro_batch_tokens && *before.micro_batch_tokens < longest_row;
  if (!tiles && before.activations != Offload::None && request.layout.recomputed_layers == 0)
    return {};
  for (const auto& setting : given.items()) choices.erase(setting.key());
  return choices;
}

void SavedRun::note_changes(const Json& settings, const Console& console) const {
  const auto shown = [](const Json& value) {
    return value.is_string() ? value.get<std::string>() : to_line(value);
  };
  const Json before = recipe_in(part("settings"));
  const Json now = recipe_in(settings);
  Names changes;
  for (const auto& [name, value] : now.items()) {
    if (!same(field(before, name), value))
      changes.push_back(cat(name, " from ", shown(field(before, name)), " to ", shown(value)));
  }
  if (!changes.empty()) console(Severity::Note, "changed since the checkpoint: " + join(changes));
}

std::unique_ptr<SavedRun> try_saved_run(const Path& path) {
  try {
    return std::make_unique<SavedRun>(path);
  } catch (const InputError&) {
    return nullptr;
  }
}

std::optional<std::string> find_best(const Progress& progress, const Json& job,
                                     const Path& output) {
  Names folders = field(job, "earlier_folders");
  folders.insert(folders.begin(), std::filesystem::absolute(output));
  for (const std::string& folder : folders) {
    const auto found = try_saved_run(Path(folder) / cat("checkpoint-", progress.best_step));
    if (!found) continue;
    const auto agrees = [&](const char* name) { return same(found->part(name), field(job, name)); };
    // Checksums of samples cannot be held against those of whole tensors.
    if (agrees("adapter") && agrees("data") && (found->is_of_first_release() || agrees("model")) &&
        (found->progress().best_loss == progress.best_loss || found->progress().evaluation_pending))
      return found->path();
  }
  return {};
}

}  // namespace trimtab
