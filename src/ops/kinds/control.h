#pragma once

#include "ops/definition.h"

namespace trimtab::ops {

/// Ends the life of a segment's buffer.
struct Release : Definition {
  static constexpr std::string_view kName = "release";
  static constexpr Runner kRunner = Runner::Executor;
  template <class T>
  struct Operands {
    T buffer = operand<T>("buffer", None);
  };
};

/// Gives a table its place for the phase, and no values: tiles write its rows before they read
/// them, in an order that the program does not show.
struct Reserve : Definition {
  static constexpr std::string_view kName = "reserve";
  static constexpr Runner kRunner = Runner::Executor;
  template <class T>
  struct Operands {
    T table = operand<T>("table", Write);
  };
};

/// Waits for the op with the same ticket.
struct Await : Definition {
  static constexpr std::string_view kName = "await";
  static constexpr Runner kRunner = Runner::Executor;
};

}  // namespace trimtab::ops
