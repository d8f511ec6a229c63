#pragma once

#include "ops/definition.h"

namespace trimtab::ops {

struct Zero : Definition {
  static constexpr std::string_view kName = "zero";
  template <class T>
  struct Operands {
    T out = operand<T>("out", Write);
  };
};

}  // namespace trimtab::ops
