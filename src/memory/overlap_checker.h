#pragma once

#include "memory/plan.h"

namespace trimtab {

/// Throws InvalidProgram if two live buffers share a byte, or one is misaligned or lies beyond
/// what the plan states for its phase.
///
/// It replays the program against the offsets, and shares no code with the planner.
void check_overlaps(const Program& program, const MemoryPlan& plan);

}  // namespace trimtab
