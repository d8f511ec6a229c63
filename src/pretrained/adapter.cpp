#include "pretrained/adapter.h"

#include <cmath>
#include <map>
#include <set>

#include "core/text.h"
#include "pretrained/expert_targets.h"
#include "trimtab/error.h"

namespace trimtab {
namespace {

constexpr const char* kAllLinear = "all-linear";

Names linear_named(const Json& pattern, const Model& model, const NameRules& rules) {
  const Names& linear = model.linear_modules;
  if (pattern == kAllLinear) return {linear.begin(), linear.end() - 1};  // all but the head
  return is_set(pattern) ? rules.named_by(pattern, linear) : Names{};
}

/// The targets as a list of names, each of which names a linear layer.
Names checked_targets(const Json& wanted, const Model& model, const NameRules& rules) {
  const Json pattern = is_set(wanted) ? wanted : Json(model.architecture.default_lora_targets);
  Names modules = linear_named(kAllLinear, model, rules);
  std::ranges::copy(former_modules(model), std::back_inserter(modules));
  if (pattern == kAllLinear) return last_parts(modules);
  modules.push_back(model.linear_modules.back());
  const Names linear = modules;
  const std::string embedding = modules.emplace_back(word_tables(model).front());
  Names found;
  for (const Json& part : pattern) {  // a string is its own only part
    const auto name = part.get<std::string>();
    if (name == kAllLinear) throw InputError("all-linear stands alone; list the layers instead");
    found = rules.named_by(pattern.is_string() ? part : Json::array({part}), modules);
    if (contains(found, embedding)) {
      throw InputError(cat(name, " names the embedding; LoRA is for linear layers, and ",
                           "lora_modules_to_save trains a module whole"));
    }
    if (found.empty()) {
      throw InputError(
          cat(name, " names no linear layer; ", rules.advice(name, linear, {kAllLinear})));
    }
  }
  return pattern.is_string() ? found : pattern.get<Names>();
}

Names adapted_modules(const Adapter& adapter, const Model& model, const NameRules& rules) {
  const auto named = [&](const char* key) {
    Names names;
    in_context(key, [&] { names = linear_named(field(adapter.config, key), model, rules); });
    return names;
  };
  const Names excluded = named("exclude_modules");
  Names modules = named("target_modules");
  const Json& layers = field(adapter.config, "layers_to_transform");
  const Json& targets = field(adapter.config, "target_modules");
  std::set<std::string> numbers;
  for (const Json& layer : layers) numbers.insert(layer.dump());
  const auto in_chosen_layer = [&](const std::string& module) {
    std::istringstream parts(module);
    for (std::string part; std::getline(parts, part, '.');) {
      if (numbers.contains(part)) return true;
    }
    return numbers.empty() || (targets.is_array() && contains(targets.get<Names>(), module));
  };
  std::erase_if(modules, [&](const std::string& module) {
    return contains(adapter.saved_modules, module) || contains(excluded, module) ||
           !in_chosen_layer(module);
  });
  for (const std::string& name : targeted_parameters(adapter.config, model, rules)) {
    if (!contains(adapter.saved_modules, name.substr(0, name.rfind('.')))) modules.push_back(name);
  }
  return modules;
}

std::vector<LoraTarget> targets_of(const Adapter& adapter, const Model& model,
                                   const NameRules& rules) {
  const Names modules = adapted_modules(adapter, model, rules);
  if (modules.empty()) throw InputError("target_modules names no linear layer of this model");
  const auto of_each = [&](const char* key, const char* otherwise) {
    std::vector<double> values(modules.size(), field(adapter.config, otherwise).get<double>());
    Names patterns;
    std::vector<double> numbers;
    for (const auto& [pattern, number] : field(adapter.config, key).items()) {
      patterns.push_back(pattern);
      numbers.push_back(number.get<double>());
    }
    if (patterns.empty()) return values;
    in_context(key, [&] {
      const auto found = rules.first_matches(patterns, modules, true);
      for (std::size_t i = 0; i < modules.size(); ++i) {
        if (const std::optional<std::size_t> index = found[i]) values[i] = numbers[*index];
      }
    });
    return values;
  };
  const std::vector<double> ranks = of_each("rank_pattern", "r");
  const std::vector<double> alphas = of_each("alpha_pattern", "lora_alpha");
  const bool by_root = is_set(field(adapter.config, "use_rslora"));
  std::vector<LoraTarget> targets;
  targets.reserve(modules.size());
  for (std::size_t i = 0; i < modules.size(); ++i) {
    targets.push_back({modules[i], std::llround(ranks[i]),
                       static_cast<float>(alphas[i] / (by_root ? std::sqrt(ranks[i]) : ranks[i]))});
  }
  return targets;
}

std::vector<int64_t> token_ids(const Json& list) {
  const auto is_id = [](const Json& id) {
    return id.is_number_integer() && id >= 0 && id < kMostWords;
  };
  if (!list.is_array() || list.empty() || !std::ranges::all_of(list, is_id) ||
      list.get<std::set<int64_t>>().size() != list.size())
    throw InputError("trainable_token_indices must list token ids, each once");
  return list.get<std::vector<int64_t>>();
}

/// With all but its targets.
Adapter with_extras(const Json& config, const Model& model, bool tied) {
  const Json& names = field(config, "modules_to_save");
  if (is_set(names) && !(names.is_array() && std::ranges::all_of(names, &Json::is_string)))
    throw InputError("modules_to_save must be a list of names");
  Adapter adapter{.config = config, .saved_modules = saved_by(names, model)};
  const Json& indices = field(config, "trainable_token_indices");
  if (!is_set(indices)) return adapter;
  const Names tables = word_tables(model);
  const Json by_name = indices.is_object() ? indices : Json::object({{tables.front(), indices}});
  for (const auto& entry : by_name.items()) {
    const auto table = std::ranges::find_if(
        tables, [&](const std::string& module) { return ends_with_name(module, entry.key()); });
    if (table == tables.end()) {
      throw InputError(cat("trainable_token_indices names ", entry.key().substr(0, 100),
                           ", which is neither embedding nor head"));
    }
    const std::vector<int64_t> ids = token_ids(entry.value());
    if (!adapter.tokens.empty() && ids != adapter.tokens)
      throw InputError("trainable_token_indices must list the same ids for embedding and head");
    if (contains(adapter.saved_modules, *table))
      throw InputError(cat(*table, " is in both modules_to_save and trainable_token_indices"));
    adapter.tokens = ids;
    if (!contains(adapter.token_modules, *table)) adapter.token_modules.push_back(*table);
  }
  if (tied && adapter.token_modules == Names{tables.back()} &&
      !contains(adapter.saved_modules, tables.front()))
    throw InputError("trainable_token_indices names a tied head without the embedding");
  return adapter;
}

/// Sets the keys under which the tokens are both read and predicted.
void train_tokens(Json& config, const std::vector<int64_t>& tokens, const Model& model, bool tied,
                  const Console& console) {
  const Names both = word_tables(model);
  const Names saved = saved_by(config["modules_to_save"], model);
  Names tables = both;
  std::erase_if(tables, [&](const std::string& table) { return contains(saved, table); });
  if (tokens.empty() || tables.empty()) return;
  if (tied && !contains(tables, both.back())) {
    console(Severity::Note, cat(both.front(), " trains whole too: PEFT cannot load token rows ",
                                "beside a saved tied head"));
    config["modules_to_save"].push_back(both.front());
    return;
  }
  if (tied) tables.resize(1);  // PEFT lets the head follow the embedding
  for (const std::string& table : tables)
    config["trainable_token_indices"][last_part(table)] = tokens;
}

/// Dropout can be changed. The other settings describe the adapter, and have to agree.
void apply_given(const LoraRequest& request, Json& config, const std::string& adapter,
                 const Model& model) {
  if (contains(request.given, "lora_dropout"))
    config["lora_dropout"] = field(request.settings, "lora_dropout");
  for (const auto& [name, key] : kPeftKeys) {
    const Json& given = field(request.settings, name);
    const Json& stored = field(config, key);
    if (!contains(request.given, name) || given == stored) continue;
    const std::string_view which = key;
    bool alike = which == "modules_to_save" && saved_by(given, model) == saved_by(stored, model);
    if (which == "target_modules") {
      in_context(name, [&] {
        alike =
            linear_named(given, model, request.rules) == linear_named(stored, model, request.rules);
      });
    }
    if (which == "target_parameters") {
      alike = targeted_parameters({{key, given}}, model, request.rules) ==
              targeted_parameters(config, model, request.rules);
    }
    const auto shown = [](const Json& value) {
      return value.is_string() ? value.get<std::string>() : to_line(value);
    };
    if (!alike) {
      throw InputError(cat(name, " is ", shown(given), ", but the adapter ", adapter, " has ",
                           shown(stored), "; leave ", name, " out"));
    }
  }
}

/// PEFT cannot have these beside target_parameters.
void require_plain_beside_parameters(const Json& config, const Model& model) {
  if (!is_set(field(config, "target_parameters"))) return;
  if (const Json& dropout = field(config, "lora_dropout"); dropout > 0) {
    throw InputError(
        cat("lora_dropout is ", dropout.dump(), ", but PEFT loads LoRA on routers ",
            "and experts only without dropout; leave lora_dropout out, or set it to 0"));
  }
  if (is_set(field(config, "use_dora")))
    throw InputError(
        "PEFT has no DoRA on routers or experts; leave use_dora out, or name other layers in "
        "lora_target_modules");
  const auto is_bias = [](const Parameter& one) { return one.of_experts && !one.decays; };
  if (field(config, "bias") != "none" && std::ranges::any_of(model.parameters, is_bias))
    throw InputError("lora_bias must be none with LoRA on routers or experts that have biases");
}

bool includes(const std::vector<int64_t>& tokens, const std::vector<int64_t>& wanted) {
  const std::set<int64_t> all(tokens.begin(), tokens.end());
  return std::ranges::all_of(wanted, [&](int64_t token) { return all.contains(token); });
}

}  // namespace

Adapter Adapter::create(const LoraRequest& request, const Model& model,
                        const std::vector<int64_t>& new_tokens, bool tied, const Console& console) {
  const NameRules& rules = request.rules;
  Json config;
  for (const auto& [name, key] : kPeftKeys) config[key] = field(request.settings, name);
  in_context("lora_target_modules", [&] {
    if (config["target_modules"] != Json::array()) {
      config["target_modules"] = checked_targets(config["target_modules"], model, rules);
    } else if (!is_set(config["target_parameters"])) {
      throw InputError("expected at least one module name, or lora_target_parameters");
    }
    target_former_modules(config, model, rules);
  });
  if (is_set(config["target_parameters"]) && !contains(request.given, "lora_dropout")) {
    config["lora_dropout"] = 0.0;
    console(Severity::Note, "LoRA is on routers or experts too, so it has no dropout, as in PEFT");
  }
  require_plain_beside_parameters(config, model);
  config["peft_type"] = "LORA";
  config["task_type"] = model.score.empty() ? "CAUSAL_LM" : "SEQ_CLS";
  if (!model.score.empty() && !contains(saved_by(config["modules_to_save"], model), kScoreModule))
    config["modules_to_save"].push_back(kScoreModule);
  config["fan_in_fan_out"] = model.architecture.transposed;
  for (const Json& name : config["modules_to_save"]) {
    if (!saved_by(Json::array({name}), model).empty()) continue;
    throw InputError(cat("lora_modules_to_save: ", name.get<std::string>(), " names no module; ",
                         rules.advice(name.get<std::string>(), all_modules(model))));
  }
  train_tokens(config, new_tokens, model, tied, console);
  Adapter adapter = with_extras(config, model, tied);
  if (adapted_modules(adapter, model, rules).empty()) {
    throw InputError(
        "lora_modules_to_save covers all of lora_target_modules, which leaves LoRA no layer; name "
        "other modules in one of them");
  }
  adapter.targets = targets_of(adapter, model, rules);
  return adapter;
}

Adapter Adapter::open(const LoraRequest& request, const AdapterFiles& files, const Model& model,
                      const std::vector<int64_t>& new_tokens, bool tied) {
  Json config = files.config;
  if (!is_set(config["target_modules"]) && !is_set(field(config, "target_parameters")))
    config["target_modules"] = model.architecture.default_lora_targets;
  Adapter adapter;
  in_context(Path(files.folder) / file_name::kAdapterConfig, [&] {
    target_former_modules(config, model, request.rules);
    adapter = with_extras(config, model, tied);
    adapter.targets = targets_of(adapter, model, request.rules);
  });
  apply_given(request, adapter.config, files.name, model);
  require_plain_beside_parameters(adapter.config, model);
  const std::string embedding = word_tables(model).front();
  const bool in_rows =
      contains(adapter.token_modules, embedding) && includes(adapter.tokens, new_tokens);
  if (!(new_tokens.empty() || in_rows || contains(adapter.saved_modules, embedding))) {
    throw InputError(cat("additional_special_tokens has tokens that the adapter ", files.name,
                         " does not train; merge it with `trimtab export --merge`, and start a "
                         "new one"));
  }
  return adapter;
}

Json Adapter::settings() const {
  Json settings;
  for (const auto& [name, key] : kPeftKeys) settings[name] = field(config, key);
  return settings;
}

bool Adapter::covers_resize(const Model& model, int64_t from, int64_t to, bool tied) const {
  Names tables = word_tables(model);
  const auto is_saved = [&](const std::string& table) { return contains(saved_modules, table); };
  const bool any_whole = std::ranges::any_of(tables, is_saved);
  if (to <= from) return to == from || any_whole;
  if (tied && !any_whole) tables.resize(1);
  const bool has_rows =
      std::ranges::count_if(tokens, [&](int64_t id) { return id >= from && id < to; }) == to - from;
  return std::ranges::all_of(tables, [&](const std::string& table) {
    return is_saved(table) || (has_rows && contains(token_modules, table));
  });
}

}  // namespace trimtab
