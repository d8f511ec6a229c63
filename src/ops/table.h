#pragma once

#include <array>
#include <cstdint>
#include <string_view>
#include <vector>

#include "ops/op.h"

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

enum class Runner : std::uint8_t {
  Executor,  ///< Ordering and lifetimes.
  Arenas,    ///< Moves bytes from one arena to another.
  Ranks,     ///< A collective: all ranks run it together.
  Host,      ///< Moves data between the arenas and the world outside.
  Kernel,    ///< Arithmetic, implemented by every kernel set.
};

struct OperandSpec {
  std::string_view name;
  Access access;
  bool optional = false;
};

struct OpSpec {
  OpKind kind;
  std::string_view name;
  Runner runner;
  std::vector<OperandSpec> operands;
  /// Throws InvalidProgram unless shapes, dtypes and attributes agree.
  void (*check_shapes)(const Op&);
};

inline constexpr std::size_t kMostOperands = 11;

const OpSpec& spec_of(OpKind kind);

/// Checks an op against its row of the table, and throws InvalidProgram naming the operand.
void check_signature(const Op& op);

/// Whom a collective is with.
Axis axis_of(const Op& op);

/// Whether the order of two ops matters: one writes what the other touches.
bool conflict(const Op& a, const Op& b);

/// The first `N` operands, for structured bindings. Those beyond the op's own are left out.
template <std::size_t N>
std::array<View, N> operands_of(const Op& op) {
  std::array<View, N> views;
  for (std::size_t i = 0; i < N && i < op.operands.size(); ++i) views[i] = op.operands[i];
  return views;
}

}  // namespace trimtab
