#pragma once

#include "program/program.h"

namespace trimtab {

/// Throws InvalidProgram, naming the segment and the op, unless
///  - every op meets its signature and has the scratch that it declares;
///  - every view lies within its buffer, and all those of a computation in one arena;
///  - nothing is read before it is written, however segments are repeated or skipped;
///  - a segment's buffers are released once, in that segment, after their last use;
///  - no op conflicts with one in flight on another stream, and each such op is awaited;
///  - it keeps the rules between ranks in rank_rules.h.
void verify(const Program& program);

}  // namespace trimtab
