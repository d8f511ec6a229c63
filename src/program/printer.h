#pragma once

#include <string>

#include "program/program.h"

namespace trimtab {

/// One op on one line, with its operands by name.
std::string to_text(const Program& program, const Op& op);

/// Every segment, an op a line. Equal programs give equal text, so it can be diffed.
std::string to_text(const Program& program);

}  // namespace trimtab
