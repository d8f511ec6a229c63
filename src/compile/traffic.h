#pragma once

#include "compile/job.h"

namespace trimtab {

/// The bytes that a rank sends, by mesh axis.
struct Traffic {
  int64_t data = 0;
  int64_t tensor = 0;
};

/// In a training step whose rows are all of the longest, if collectives run as rings: among N ranks
/// a gather or a scatter sends (N - 1) / N of the whole, and a sum for all twice that.
Traffic traffic_of(const Job& job);

}  // namespace trimtab
