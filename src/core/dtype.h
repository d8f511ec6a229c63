#pragma once

#include <cstddef>
#include <cstdint>
#include <string_view>

#include "trimtab/settings.h"

namespace trimtab {

using std::int64_t;

template <class Enum>
constexpr std::size_t index_of(Enum value) {
  return static_cast<std::size_t>(value);
}

constexpr int64_t size_of(DType dtype) {
  switch (dtype) {
    case DType::BF16:
    case DType::F16:
      return 2;
    case DType::F64:
    case DType::I64:
      return 8;
    default:
      return 4;
  }
}

/// The name that safetensors uses.
constexpr std::string_view name_of(DType dtype) {
  constexpr std::string_view kNames[] = {"F32", "BF16", "F16", "F64", "I32", "I64"};
  return kNames[static_cast<std::size_t>(dtype)];
}

/// True for the types that hold weights and activations.
constexpr bool is_real(DType dtype) {
  return dtype == DType::F32 || dtype == DType::BF16 || dtype == DType::F16;
}

constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
constexpr int64_t round_up(int64_t a, int64_t multiple) { return ceil_div(a, multiple) * multiple; }

}  // namespace trimtab
