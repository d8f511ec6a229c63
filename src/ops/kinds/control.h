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

/// Waits for the op with the same ticket.
struct Await : Definition {
  static constexpr std::string_view kName = "await";
  static constexpr Runner kRunner = Runner::Executor;
};

}  // namespace trimtab::ops
