#include "pretrained/identity.h"

#include <set>

#include "core/checksum.h"
#include "core/text.h"

namespace trimtab {
namespace {

constexpr std::string_view kOfConfig = "config.json's ";

Facts with_checksums(const Pretrained& model, const BaseWeights::Checksums& sums) {
  const Names incidental{"transformers_version", "_name_or_path", "use_cache"};
  Facts facts = Json::object();
  // A text model is the same model inside a multimodal one as it is by itself.
  Json config = model.files().config;
  const Architecture& a = model.stored().architecture;
  if (a.multimodal) {
    config = merged(merged(config, text_config(config)), {{"tie_word_embeddings", a.tied_head}});
    config.erase("text_config");
  }
  for (const auto& [key, value] : config.items()) {
    if (!contains(incidental, key)) append(facts, cat(kOfConfig, key), value);
  }
  append(facts, "random_weights", sums.empty());
  const std::string base = a.names.in_files(a.names.base);
  for (const auto& [name, sum] : sums) {
    std::string alone = name;
    if (a.multimodal)
      alone = name.starts_with(base) ? "model." + name.substr(base.size()) : "lm_head.weight";
    append(facts, "the checksum of " + alone, sum);
  }
  return facts;
}

Facts filtered(const Facts& facts, const std::function<bool(const std::string&)>& keeps) {
  Facts kept = Json::object();
  for (const auto& [name, value] : facts.items()) {
    if (keeps(name)) append(kept, name, value);
  }
  return kept;
}

}  // namespace

Facts identity_of(Pretrained& model, int threads, const Team& team) {
  const BaseWeights& base = model.weights().base();
  const auto folders = team.on_node(std::filesystem::weakly_canonical(model.files().folder));
  const bool shared = std::ranges::count(folders, folders.front()) == team.local_ranks;
  BaseWeights::Checksums sums =
      base.checksums(shared ? team.local_rank : 0, shared ? team.local_ranks : 1, threads);
  for (const Json& part : team.on_node(sums)) {
    if (shared) sums.merge(part.get<BaseWeights::Checksums>());
  }
  return with_checksums(model, sums);
}

Facts sampled_identity_of(Pretrained& model) {
  return with_checksums(model, model.weights().base().sampled_checksums());
}

Facts adapter_identity_of(const Pretrained& model) {
  const std::optional<Adapter>& adapter = model.adapter();
  Facts facts{{"use_peft", adapter.has_value()}};
  if (adapter) {
    for (const char* key : {"r", "lora_alpha", "use_rslora", "rank_pattern", "alpha_pattern"}) {
      const Json& value = field(adapter->config, key);
      facts[cat("LoRA's ", key)] = is_set(value) ? value : Json();
    }
    for (const std::string& module : adapter->saved_modules)
      append(facts, cat("whether ", module, " is saved"), true);
    if (!adapter->tokens.empty()) facts["the list of trained tokens"] = adapter->tokens;
    if (model.settings().lora_bias != LoraBias::None)
      facts["lora_bias"] = field(adapter->config, "bias");
    if (const Quantisation kind = model.settings().quantisation; kind != Quantisation::None)
      facts["the quantisation"] =
          cat(is_nested(kind) ? "nested_" : "", is_fp4(kind) ? "fp4" : "nf4");
    if (model.settings().dora) facts["use_dora"] = true;
    for (const LoraTarget& target : adapter->targets)
      append(facts, cat("whether ", target.module, " is adapted"), true);
  }
  if (model.resized()) facts["the vocabulary's size"] = model.vocabulary();
  return facts;
}

Json adapter_checksum(const Pretrained& model) {
  const std::optional<AdapterFiles>& adapter = model.adapter_files();
  if (!adapter) return {};
  const File file = File::open(adapter->weights);
  return hex(checksum(file, 0, file.size()));
}

Facts without_config(const Facts& facts) {
  return filtered(facts, [](const std::string& name) { return !name.starts_with(kOfConfig); });
}

bool has_config(const Facts& facts) { return without_config(facts).size() != facts.size(); }

std::optional<Difference> difference_from_base(const Facts& model, const Facts& base) {
  if (is_set(field(base, "random_weights"))) return {};
  // These change no number that the checksums do not cover.
  Names free{"dtype", "_token_id", "architectures",  "quantization_config", "dropout",
             "pdrop", "head_dim",  "pretraining_tp", "vision_config",       "audio_config"};
  const std::string uses_window = cat(kOfConfig, "use_sliding_window");
  if (field(model, uses_window) == false || field(base, uses_window) == false)
    free.push_back(cat(kOfConfig, "sliding_window"));  // which Transformers then saves as null
  std::multiset<std::string> names;
  for (const Facts* side : {&model, &base}) {
    for (const auto& fact : side->items()) names.insert(fact.key());
  }
  const auto counts = [&](const std::string& name) {
    const auto ends = [&](const std::string& end) { return name.ends_with(end); };
    return names.count(name) == 2 && name.starts_with(kOfConfig) &&
           std::ranges::none_of(free, ends);
  };
  if (auto found = difference(without_config(model), without_config(base))) return found;
  return difference(filtered(model, counts), filtered(base, counts));
}

}  // namespace trimtab
