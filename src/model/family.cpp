#include "model/family.h"

#include <map>

#include "core/text.h"

namespace trimtab {
namespace {

std::map<std::string_view, Family>& families() {
  static std::map<std::string_view, Family> by_type;
  return by_type;
}

}  // namespace

RegisteredFamily::RegisteredFamily(const Family& family) noexcept {
  families().emplace(family.model_type, family);
}

const Family& family_of(const ConfigReader& config) {
  const auto found = families().find(config.text("model_type", ""));
  if (found != families().end()) return found->second;
  std::string known;
  for (const auto& [type, family] : families()) known += cat(known.empty() ? "" : ", ", type);
  config.reject("model_type",
                cat("this architecture is not supported; use a model of type ", known));
}

}  // namespace trimtab
