#pragma once

#include <optional>

#include "compile/job.h"

namespace trimtab {

/// What the arenas may take; none for no limit.
struct Budget {
  std::optional<int64_t> device_bytes;
  std::optional<int64_t> node_bytes;
};

/// Compiles the job, choosing what its settings leave out so that it stays within
/// `budget`: first a smaller token capacity, which costs little, then as few recomputed layers as
/// fit. If nothing fits, the result is the smallest job, for the caller to report.
Job fit_job(const JobSettings& settings, const Budget& budget);

}  // namespace trimtab
