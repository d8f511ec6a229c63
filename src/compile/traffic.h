#pragma once

#include "compile/job.h"

namespace trimtab {

/// What a rank sends in a collective of a micro-batch of `tokens`, if it runs as a ring: among N
/// ranks a gather or a scatter sends (N - 1) / N of the whole, and a sum for all twice that.
double sent_bytes(const Program& program, const Op& op, int64_t tokens);

/// The bytes that a rank sends, by mesh axis.
struct Traffic {
  int64_t data = 0;
  int64_t tensor = 0;
};

/// In a training step whose rows are all of the longest.
Traffic traffic_of(const Job& job);

}  // namespace trimtab
