#pragma once

// What the engine writes for people.

#include <cstdint>
#include <functional>
#include <string>
#include <vector>

#include "trimtab/settings.h"

namespace trimtab {

enum class Severity : std::uint8_t { Info, Note, Warning };

void to_standard_error(Severity severity, const std::string& text);

using Console = std::function<void(Severity, const std::string&)>;

/// In MiB or GiB.
std::string size_text(std::int64_t bytes);
/// With commas between the thousands.
std::string count_text(std::int64_t count);
std::string join(const std::vector<std::string>& parts, std::string_view separator = ", ");

/// As torch and config.json spell it.
std::string torch_name(DType dtype);
/// Of a weight. Throws an InputError for any other name.
DType dtype_named(const std::string& name);

}  // namespace trimtab
