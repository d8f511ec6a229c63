#include "core/json.h"

#include <map>

#include "core/folder.h"
#include "core/text.h"
#include "trimtab/error.h"

namespace trimtab {
namespace {

constexpr auto kReplace = Json::error_handler_t::replace;

}  // namespace

Json parse_json(std::string_view text) {
  // By way of sorted keys, or a long object would take quadratic time.
  return nlohmann::json::parse(text, nullptr, /*allow_exceptions=*/false);
}

Json read_json(const std::filesystem::path& path) {
  Json document = parse_json(read_file(path));
  if (!document.is_object())
    throw InputError(cat(path.string(), " is not a JSON object; download or copy it again"));
  return document;
}

std::string to_document(const Json& value) { return value.dump(2, ' ', true, kReplace) + "\n"; }

std::string to_line(const Json& value) {
  // Within strings, newlines are escaped.
  std::string line;
  for (const char mark : value.dump(0, ' ', true, kReplace)) {
    if (mark != '\n') {
      line += mark;
    } else if (line.back() == ',') {
      line += ' ';
    }
  }
  return line;
}

const Json& field(const Json& object, std::string_view key) {
  static const Json null;
  const auto found = object.find(key);
  return found == object.end() ? null : *found;
}

void append(Json& object, const std::string& key, Json value) {
  object.get_ref<Json::object_t&>().emplace_back(key, std::move(value));
}

Json merged(Json object, const Json& changes) {
  for (const auto& [key, value] : changes.items()) object[key] = value;
  return object;
}

bool same(const Json& a, const Json& b) { return nlohmann::json(a) == nlohmann::json(b); }

bool is_set(const Json& value) {
  if (value.is_boolean()) return value.get<bool>();
  if (value.is_string()) return !value.get_ref<const std::string&>().empty();
  return value.is_number() ? value != 0 : !value.empty();
}

std::optional<Difference> difference(const Facts& ours, const Facts& theirs) {
  const Json null;
  std::map<std::string, std::array<const Json*, 2>> sides;
  for (const auto& [name, value] : ours.items()) sides[name] = {&value, &null};
  for (const auto& [name, value] : theirs.items())
    sides.try_emplace(name, std::array{&null, &null}).first->second[1] = &value;
  for (const Facts* facts : {&ours, &theirs}) {
    for (const auto& fact : facts->items()) {
      const auto [one, other] = sides[fact.key()];
      if (!same(*one, *other)) return Difference{fact.key(), to_line(*one), to_line(*other)};
    }
  }
  return {};
}

}  // namespace trimtab
