#pragma once

#include <sstream>
#include <string>

namespace trimtab {

/// Joins anything printable into one string.
template <class... Parts>
std::string cat(const Parts&... parts) {
  std::ostringstream text;
  (text << ... << parts);
  return text.str();
}

}  // namespace trimtab
