#pragma once

#include <optional>

#include "compile/job.h"

namespace trimtab {

/// Compiles the job, choosing what its settings leave out so that its `device_bytes` stay within
/// `budget`: first a smaller token capacity, which costs little, then as few recomputed layers as
/// fit. If nothing fits, the result is the smallest job, for the caller to report.
Job fit_job(const JobSettings& settings, std::optional<int64_t> budget);

}  // namespace trimtab
