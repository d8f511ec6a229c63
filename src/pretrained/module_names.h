#pragma once

// Which modules PEFT's lists and regular expressions name.

#include <functional>

#include "core/json.h"
#include "model/model.h"

namespace trimtab {

using Names = std::vector<std::string>;

/// What only the front knows of the names that users type.
struct NameRules {
  /// For each module, the first of the regular expressions that matches all of it, or with
  /// `dotted_suffix` such an end of it. They are Python's. Throws an InputError for a bad one.
  std::function<std::vector<std::optional<std::size_t>>(const Names& patterns, const Names& modules,
                                                        bool dotted_suffix)>
      first_matches;
  /// The known name that a word is a misspelling of, if any.
  std::function<std::optional<std::string>(const std::string& word, const Names& known)> intended =
      [](const std::string&, const Names&) { return std::nullopt; };

  /// A string is a regular expression for the whole name; a list holds dotted suffixes.
  [[nodiscard]] Names named_by(const Json& pattern, const Names& modules) const;
  /// The advice about a word that is not among the last parts of the modules' names.
  [[nodiscard]] std::string advice(const std::string& word, const Names& modules,
                                   const Names& also = {}) const;
};

bool contains(const Names& names, const std::string& name);
bool ends_with_name(const std::string& module, const std::string& suffix);
std::string last_part(const std::string& module);
/// Each once.
Names last_parts(const Names& modules);

/// The embedding and the head.
Names word_tables(const Model& model);
/// With a tied head, which has no parameters of its own.
Names all_modules(const Model& model);
/// Those that modules_to_save means: a name is a dotted suffix of a module, or of one around it.
Names saved_by(const Json& names, const Model& model);

/// Puts `context` before the message of an InputError.
void in_context(const std::string& context, const std::function<void()>& body);

}  // namespace trimtab
