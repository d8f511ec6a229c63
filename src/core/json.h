#pragma once

#include <filesystem>
#include <nlohmann/json.hpp>
#include <optional>
#include <string>
#include <vector>

namespace trimtab {

/// It keeps its keys in order, and so finds one in linear time.
using Json = nlohmann::ordered_json;

/// Throws an InputError unless the file holds an object.
Json read_json(const std::filesystem::path& path);
/// A discarded value if the text is not JSON.
Json parse_json(std::string_view text);
/// Indented, with a last newline.
std::string to_document(const Json& value);
std::string to_line(const Json& value);

/// Null unless `object` is one, and has the key.
const Json& field(const Json& object, std::string_view key);
/// Adds a key that is known to be new, in constant time.
void append(Json& object, const std::string& key, Json value);
/// The keys of `changes` replace or follow those of `object`.
Json merged(Json object, const Json& changes);
/// Whatever the order of their keys.
bool same(const Json& a, const Json& b);
/// Not null, false, zero or empty.
bool is_set(const Json& value);

template <class T>
Json or_null(const std::optional<T>& value) {
  return value ? Json(*value) : Json();
}

/// An object whose keys say, in words for people, what tells one thing from another.
using Facts = Json;

struct Difference {
  std::string name;
  std::string ours;
  std::string theirs;
};

/// The first fact that differs. One that is missing counts as null.
std::optional<Difference> difference(const Facts& ours, const Facts& theirs);

}  // namespace trimtab
