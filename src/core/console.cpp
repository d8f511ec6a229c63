#include "core/console.h"

#include <array>
#include <cmath>
#include <iomanip>
#include <iostream>

#include "core/text.h"
#include "trimtab/error.h"

namespace trimtab {
namespace {

constexpr std::array kTorchNames{"float32", "bfloat16", "float16"};

}  // namespace

void to_standard_error(Severity severity, const std::string& text) {
  constexpr std::array kLabels{"", "note: ", "warning: "};
  std::cerr << kLabels.at(static_cast<std::size_t>(severity)) << text << '\n';
}

std::string count_text(std::int64_t count) {
  const std::string digits = std::to_string(count);
  std::string text;
  for (std::size_t i = 0; i < digits.size(); ++i) {
    if (i > 0 && (digits.size() - i) % 3 == 0) text += ',';
    text += digits[i];
  }
  return text;
}

std::string size_text(std::int64_t bytes) {
  const bool large = bytes >= 1024 * 1024 * 1024;
  const double size = std::ldexp(static_cast<double>(bytes), large ? -30 : -20);
  const std::string digits = cat(std::fixed, std::setprecision(large ? 2 : 1), size);
  return cat(count_text(std::stoll(digits)), digits.substr(digits.find('.')),
             large ? " GiB" : " MiB");
}

std::string join(const std::vector<std::string>& parts, std::string_view separator) {
  std::string text;
  for (const std::string& part : parts) text += cat(&part == parts.data() ? "" : separator, part);
  return text;
}

std::string torch_name(DType dtype) { return kTorchNames.at(static_cast<std::size_t>(dtype)); }

DType dtype_named(const std::string& name) {
  for (std::size_t i = 0; i < kTorchNames.size(); ++i) {
    if (name == kTorchNames[i]) return static_cast<DType>(i);
  }
  throw InputError(cat(name, " is not float32, bfloat16 or float16"));
}

}  // namespace trimtab
