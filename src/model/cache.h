#pragma once

// In generation a micro-batch holds only the newest tokens of each sequence. What layers need of
// the earlier ones lies in that sequence's slot of the cache, which lasts for the phase.

#include "model/pass.h"

namespace trimtab {

/// Emits the feeds for up to `tokens` new ones, and makes the pass one that generates.
void feed_cache_inputs(Pass& pass, CacheSize size, int64_t tokens);

/// Stores x, and returns it with a row for every token so far of each of these sequences.
View with_earlier_tokens(Pass& pass, const View& x);

/// So many fp32 numbers for each slot.
View slot_states(Pass& pass, const std::string& name, int64_t width);

}  // namespace trimtab
