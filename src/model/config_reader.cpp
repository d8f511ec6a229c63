#include "model/config_reader.h"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <utility>

#include "core/text.h"
#include "trimtab/error.h"

namespace trimtab {
namespace {

using nlohmann::json;

/// Keeps every product of sizes well inside 64 bits, and every index inside 32.
constexpr std::int64_t kLargestSize = 4 * 1024 * 1024;

}  // namespace

ConfigReader::ConfigReader(std::shared_ptr<const json> values, std::string prefix)
    : values_(std::move(values)), prefix_(std::move(prefix)) {}

ConfigReader::ConfigReader(const std::string& text)
    : values_(
          std::make_shared<const json>(json::parse(text, nullptr, /*allow_exceptions=*/false))) {
  if (!values_->is_object()) throw InputError("the model's config is not a JSON object");
}

void ConfigReader::reject(const std::string& key, std::string_view problem) const {
  const std::string value =
      has(key) ? cat(" is ", values_->at(key).dump(-1, ' ', /*ensure_ascii=*/true).substr(0, 80))
               : " is missing";
  throw InputError(cat('"', prefix_, key, '"', value, ": ", problem));
}

bool ConfigReader::mentions(const std::string& key) const { return values_->contains(key); }

bool ConfigReader::empty() const { return values_->empty(); }

bool ConfigReader::has(const std::string& key) const {
  return mentions(key) && !values_->at(key).is_null();
}

std::int64_t ConfigReader::size(const std::string& key,
                                std::optional<std::int64_t> fallback) const {
  const std::int64_t value = integer(key, fallback.value_or(0));
  if (value < 1 || value > kLargestSize)
    reject(key, cat("expected a whole number from 1 to ", kLargestSize));
  return value;
}

std::int64_t ConfigReader::integer(const std::string& key, std::int64_t fallback) const {
  if (!has(key)) return fallback;
  if (!values_->at(key).is_number_integer()) reject(key, "expected a whole number");
  return values_->at(key).get<std::int64_t>();
}

double ConfigReader::number(const std::string& key, std::optional<double> fallback) const {
  if (!has(key) && fallback) return *fallback;
  if (!has(key) || !values_->at(key).is_number() || values_->at(key).get<double>() < 0) {
    reject(key, "expected a number of at least 0");
  }
  return values_->at(key).get<double>();
}

bool ConfigReader::flag(const std::string& key, bool fallback) const {
  if (!has(key)) return fallback;
  if (!values_->at(key).is_boolean()) reject(key, "expected true or false");
  return values_->at(key).get<bool>();
}

std::string ConfigReader::text(const std::string& key, const std::string& fallback) const {
  if (!has(key)) return fallback;
  if (!values_->at(key).is_string()) reject(key, "expected a string");
  return values_->at(key).get<std::string>();
}

std::vector<std::string> ConfigReader::texts(const std::string& key) const {
  if (!has(key)) return {};
  const json& list = values_->at(key);
  if (!list.is_array() ||
      !std::ranges::all_of(list, [](const json& item) { return item.is_string(); })) {
    reject(key, "expected a list of strings");
  }
  return list.get<std::vector<std::string>>();
}

ConfigReader ConfigReader::object(const std::string& key) const {
  if (has(key) && !values_->at(key).is_object()) reject(key, "expected an object");
  return {std::make_shared<const json>(has(key) ? values_->at(key) : json::object()),
          cat(prefix_, key, ".")};
}

}  // namespace trimtab
