#pragma once

// Operands and scratch parts are the fields of a struct that is a template on their type. The same
// names then serve for a program's views, a kernel's matrices and a test's tensors.

#include <algorithm>
#include <cstdint>
#include <span>
#include <string_view>
#include <type_traits>
#include <vector>

namespace trimtab {

enum class Access : std::uint8_t {
  Read,
  Addend,  ///< Read, and may be the very view that the op writes.
  Write,
  Update,  ///< Read, then written.
  None,
};

constexpr bool reads(Access access) { return access != Access::Write && access != Access::None; }
constexpr bool writes(Access access) { return access == Access::Write || access == Access::Update; }

struct FieldSpec {
  std::string_view name;
  Access access = Access::Write;
  bool optional = false;
};

/// The fields in their order, for code that treats all alike. Each must be a `T`, or a struct of
/// those.
template <template <class> class Named, class T>
std::span<T> fields_of(Named<T>& named) {
  if constexpr (std::is_empty_v<Named<T>>) {
    return {};
  } else {
    static_assert(sizeof(named) % sizeof(T) == 0);
    return {reinterpret_cast<T*>(&named), sizeof(named) / sizeof(T)};
  }
}

template <template <class> class Named, class T>
std::vector<T> to_list(Named<T> named) {
  const std::span<T> fields = fields_of(named);
  return {fields.begin(), fields.end()};
}

/// The way back. Fields beyond the list are left out.
template <class Named, class T>
Named from_list(const std::vector<T>& list) {
  Named named;
  const std::span<T> fields = fields_of(named);
  std::copy_n(list.begin(), std::min(list.size(), fields.size()), fields.begin());
  return named;
}

namespace ops {

using enum Access;
inline constexpr bool kOptional = true;

/// Declares an operand, as its field's default: a struct of FieldSpec then describes the op, and in
/// any other the operand is left out.
template <class T>
constexpr T operand(std::string_view name, Access access, bool optional = false) {
  if constexpr (std::is_same_v<T, FieldSpec>) {
    return {name, access, optional};
  } else {
    return T{};
  }
}

/// Declares a part of the scratch. The name is that of its buffer.
template <class T>
constexpr T part(std::string_view name) {
  return operand<T>(name, Write, kOptional);
}

template <class T>
struct NoFields {};

}  // namespace ops
}  // namespace trimtab
