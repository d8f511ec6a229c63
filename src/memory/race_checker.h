#pragma once

#include "memory/plan.h"

namespace trimtab {

/// Throws InvalidProgram unless every two accesses to the same planned bytes on different streams,
/// one of them a write, are ordered by events. Scratch and releases count as writes.
///
/// The executor makes two kinds of event. An op of another stream waits for all that compute was
/// given before it, and an await makes compute wait for one such op, and so for all before it on
/// its stream. A segment ends with all of them awaited.
void check_races(const Program& program, const MemoryPlan& plan);

}  // namespace trimtab
