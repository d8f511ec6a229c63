#pragma once

#include "memory/plan.h"

namespace trimtab {

/// Gives every buffer of a verified program its offset.
///
/// Each arena is three tiers. Buffers of the run lie at the bottom. Above them, each phase stacks
/// its step buffers, and above those, each segment packs its own by their lifetimes.
MemoryPlan plan_memory(const Program& program);

}  // namespace trimtab
