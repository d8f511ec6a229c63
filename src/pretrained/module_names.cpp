#include "pretrained/module_names.h"

#include <set>

#include "core/console.h"
#include "core/text.h"
#include "trimtab/error.h"

namespace trimtab {
namespace {

using NameSet = std::set<std::string, std::less<>>;

NameSet set_of(const Json& names) { return names.is_array() ? names.get<NameSet>() : NameSet{}; }

bool has_suffix_in(std::string_view module, const NameSet& names) {
  while (!names.contains(module)) {
    const std::size_t dot = module.find('.');
    if (dot == std::string_view::npos) return false;
    module.remove_prefix(dot + 1);
  }
  return true;
}

}  // namespace

bool contains(const Names& names, const std::string& name) {
  return std::ranges::find(names, name) != names.end();
}

bool ends_with_name(const std::string& module, const std::string& suffix) {
  return has_suffix_in(module, {suffix});
}

std::string last_part(const std::string& module) { return module.substr(module.rfind('.') + 1); }

Names last_parts(const Names& modules) {
  Names parts;
  for (const std::string& module : modules) {
    if (!contains(parts, last_part(module))) parts.push_back(last_part(module));
  }
  return parts;
}

Names NameRules::named_by(const Json& pattern, const Names& modules) const {
  Names named;
  if (pattern.is_string()) {
    const auto found = first_matches({pattern.get<std::string>()}, modules, false);
    for (std::size_t i = 0; i < modules.size(); ++i) {
      if (found[i]) named.push_back(modules[i]);
    }
    return named;
  }
  const NameSet suffixes = set_of(pattern);
  std::ranges::copy_if(modules, std::back_inserter(named),
                       [&](const std::string& module) { return has_suffix_in(module, suffixes); });
  return named;
}

std::string NameRules::advice(const std::string& word, const Names& modules,
                              const Names& also) const {
  Names known = last_parts(modules);
  const std::string all = join(known);
  known.insert(known.end(), also.begin(), also.end());
  const std::optional<std::string> meant = intended(word, known);
  return meant ? cat("did you mean ", *meant, "?") : cat("they are ", all);
}

Names word_tables(const Model& model) {
  return {model.architecture.names.embedding, model.linear_modules.back()};
}

Names all_modules(const Model& model) {
  Names modules = model.modules;
  for (const std::string& table : word_tables(model)) {
    if (!contains(modules, table)) modules.push_back(table);
  }
  return modules;
}

Names saved_by(const Json& names, const Model& model) {
  const NameSet wanted = set_of(names);
  Names saved = all_modules(model);
  std::erase_if(saved, [&](std::string_view module) {
    while (!has_suffix_in(module, wanted)) {
      const std::size_t dot = module.rfind('.');
      if (dot == std::string_view::npos) return true;
      module = module.substr(0, dot);
    }
    return false;
  });
  return saved;
}

void in_context(const std::string& context, const std::function<void()>& body) {
  try {
    body();
  } catch (const InputError& error) {
    throw InputError(cat(context, ": ", error.what()));
  }
}

}  // namespace trimtab
