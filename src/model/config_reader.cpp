#include "model/config_reader.h"

#include <algorithm>
#include <cfloat>
#include <nlohmann/json.hpp>
#include <utility>

#include "core/text.h"
#include "trimtab/error.h"

namespace trimtab {
namespace {

using nlohmann::json;

/// Copying or printing a value recurses, so a deep one would overflow the stack.
constexpr int kDeepest = 64;

std::string shown(const json& value) {
  return value.dump(-1, ' ', /*ensure_ascii=*/true).substr(0, 80);
}

// NOLINTNEXTLINE(misc-no-recursion): no deeper than `levels`
bool nests_beyond(const json& value, int levels) {
  if (!value.is_structured()) return false;
  bool beyond = levels == 0;
  for (const json& item : value) beyond = beyond || nests_beyond(item, levels - 1);
  return beyond;
}

}  // namespace

ConfigReader::ConfigReader(std::shared_ptr<const json> values, std::string prefix)
    : values_(std::move(values)), prefix_(std::move(prefix)) {}

ConfigReader::ConfigReader(const std::string& text)
    : values_(
          std::make_shared<const json>(json::parse(text, nullptr, /*allow_exceptions=*/false))) {
  if (!values_->is_object()) throw InputError("the model's config is not a JSON object");
  for (const auto& [key, value] : values_->items()) {
    if (nests_beyond(value, kDeepest))
      throw InputError(cat(shown(key), " is nested more than ", kDeepest, " levels deep"));
  }
}

void ConfigReader::reject(const std::string& key, std::string_view problem) const {
  const std::string value = has(key) ? cat(" is ", shown(values_->at(key))) : " is missing";
  throw InputError(cat('"', prefix_, key, '"', value, ": ", problem));
}

bool ConfigReader::mentions(const std::string& key) const { return values_->contains(key); }

bool ConfigReader::empty() const { return values_->empty(); }

bool ConfigReader::has(const std::string& key) const {
  return mentions(key) && !values_->at(key).is_null();
}

std::int64_t ConfigReader::size(const std::string& key, std::int64_t most,
                                std::optional<std::int64_t> fallback) const {
  const bool whole = !has(key) || values_->at(key).is_number_integer();
  const std::int64_t value = whole ? integer(key, fallback.value_or(0)) : 0;
  if (value < 1 || value > most) reject(key, cat("expected a whole number from 1 to ", most));
  return value;
}

std::int64_t ConfigReader::integer(const std::string& key, std::int64_t fallback) const {
  if (!has(key)) return fallback;
  if (!values_->at(key).is_number_integer()) reject(key, "expected a whole number");
  if (values_->at(key).is_number_unsigned())
    return static_cast<std::int64_t>(
        std::min<std::uint64_t>(values_->at(key).get<std::uint64_t>(), INT64_MAX));
  return values_->at(key).get<std::int64_t>();
}

double ConfigReader::number(const std::string& key, std::optional<double> fallback) const {
  if (!has(key) && fallback) return *fallback;
  if (!has(key) || !values_->at(key).is_number() || values_->at(key).get<double>() < 0) {
    reject(key, "expected a number of at least 0");
  }
  if (values_->at(key).get<double>() > FLT_MAX) reject(key, "it is too large for fp32");
  return values_->at(key).get<double>();
}

double ConfigReader::positive(const std::string& key, std::optional<double> fallback) const {
  const double value = number(key, fallback);
  if (value < 1e-6) reject(key, "expected a number of at least 1e-6");
  return value;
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

std::vector<double> ConfigReader::numbers(const std::string& key) const {
  if (!has(key)) return {};
  const json& list = values_->at(key);
  const auto in_range = [](const json& item) {
    return item.is_number() && item >= 0 && item <= FLT_MAX;
  };
  if (!list.is_array() || !std::ranges::all_of(list, in_range))
    reject(key, "expected a list of numbers of at least 0");
  return list.get<std::vector<double>>();
}

std::vector<std::string> ConfigReader::keys() const {
  std::vector<std::string> all;
  for (const auto& item : values_->items()) all.push_back(item.key());
  return all;
}

ConfigReader ConfigReader::over(const ConfigReader& defaults) const {
  auto merged = std::make_shared<json>(*defaults.values_);
  merged->update(*values_);
  return {std::move(merged), prefix_};
}

ConfigReader ConfigReader::object(const std::string& key) const {
  if (has(key) && !values_->at(key).is_object()) reject(key, "expected an object");
  return {std::make_shared<const json>(has(key) ? values_->at(key) : json::object()),
          cat(prefix_, key, ".")};
}

}  // namespace trimtab
