#include "pretrained/expert_targets.h"

#include "core/console.h"
#include "core/text.h"
#include "trimtab/error.h"

namespace trimtab {
namespace {

constexpr const char* kKey = "target_parameters";

Names former_modules_of(const std::string& parameter, const Model& model) {
  const ExpertTraits& experts = model.architecture.experts;
  if (!experts.named_as_modules) return {};
  const std::string module = parameter.substr(0, parameter.rfind('.'));
  if (parameter.ends_with(".weight")) return {module};
  const Names& own = experts.published.projections;
  if (parameter.ends_with(".down_proj")) return {cat(module, ".", own.at(2))};
  return {cat(module, ".", own.at(0)), cat(module, ".", own.at(1))};
}

/// Their last two parts where those name no others.
Names shortened(const Names& parameters, const Model& model, const NameRules& rules) {
  Names ends;
  for (const std::string& name : parameters) {
    const std::string end = name.substr(name.rfind('.', name.rfind('.') - 1) + 1);
    if (!contains(ends, end)) ends.push_back(end);
  }
  return rules.named_by(ends, model.linear_parameters) == parameters ? ends : parameters;
}

}  // namespace

Names former_modules(const Model& model) {
  Names modules;
  for (const std::string& parameter : model.linear_parameters)
    std::ranges::copy(former_modules_of(parameter, model), std::back_inserter(modules));
  return modules;
}

void target_former_modules(Json& config, const Model& model, const NameRules& rules) {
  const Json pattern = field(config, "target_modules");
  const Names all = former_modules(model);
  if (all.empty() || !is_set(pattern)) return;
  const Names named = pattern == "all-linear" ? all : rules.named_by(pattern, all);
  if (named.empty()) return;
  const Names given = targeted_parameters(config, model, rules);
  Names parameters;
  for (const std::string& parameter : model.linear_parameters) {
    const Names own = former_modules_of(parameter, model);
    const auto count = std::ranges::count_if(own, std::bind_front(contains, std::cref(named)));
    if (count > 0 || contains(given, parameter)) parameters.push_back(parameter);
    if (count == 0 || own.size() == 1) continue;
    if (count == 1) {
      throw InputError(cat("the experts' ", last_part(own[0]), " and ", last_part(own[1]),
                           " are one tensor, so LoRA needs both or neither of them"));
    }
    constexpr const char* kFused = R"(.*\.gate_up_proj)";
    const Json rank = 2 * field(config, "r").get<int64_t>();
    const Json alpha = 2 * field(config, "lora_alpha").get<double>();
    config["rank_pattern"][kFused] = rank;
    config["alpha_pattern"][kFused] = alpha;
  }
  config[kKey] = shortened(parameters, model, rules);
}

Names targeted_parameters(const Json& config, const Model& model, const NameRules& rules) {
  const Json& wanted = field(config, kKey);
  if (!is_set(wanted)) return {};
  const Names& known = model.linear_parameters;
  for (const Json& name : wanted) {
    if (!rules.named_by(Json::array({name}), known).empty()) continue;
    throw InputError(cat(kKey, ": ", name.get<std::string>().substr(0, 100),
                         " names no tensor of a router or of experts; ",
                         known.empty() ? "the model has none, so use lora_target_modules"
                                       : "they are " + join(shortened(known, model, rules))));
  }
  return rules.named_by(wanted, known);
}

}  // namespace trimtab
