#pragma once

#include <vector>

#include "program/program.h"

namespace trimtab {

/// An op as it was emitted: in an order that is right if each op ends before the next starts.
struct Draft {
  Op op;
  int stretch = 0;     ///< The stretch of work that it belongs to; see Builder::end_stretch.
  bool early = false;  ///< A prefetch.
};

/// Lets the ops of other streams run beside compute.
///
/// A prefetch moves up to the start of the stretch before its own, unless it depends on an op in
/// between. Each op in flight is awaited before the first that conflicts with it; one that holds a
/// segment's buffer, at the latest when the stretch after its own ends.
std::vector<Op> overlap(const Program& program, std::vector<Draft> drafts);

}  // namespace trimtab
