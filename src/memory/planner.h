#pragma once

#include <numeric>

#include "memory/plan.h"

namespace trimtab {

using PurposeBytes = std::array<int64_t, kPurposes>;

inline int64_t total(const PurposeBytes& bytes) { return std::reduce(bytes.begin(), bytes.end()); }

/// Gives every buffer of a verified program its offset.
///
/// Each arena is three tiers. Buffers of the run lie at the bottom. Above them, each phase stacks
/// its step buffers, and above those, each segment packs its own by their lifetimes.
MemoryPlan plan_memory(const Program& program);

/// What the device arena holds at each op of one of the program's segments.
std::vector<PurposeBytes> device_contents(const Program& program, const Segment& segment);

}  // namespace trimtab
