#pragma once

// Loops on the OpenMP threads that ATen and BLAS use too. Inside one, another runs serially.

#include <c10/util/FunctionRef.h>

#include <cstdint>

namespace trimtab::cpu {

/// Splits [0, count) evenly among the threads. `cost` is the elements that one index touches:
/// little work is not worth waking them for.
void parallel_ranges(std::int64_t count, std::int64_t cost,
                     c10::function_ref<void(std::int64_t, std::int64_t)> body);

/// Gives each task to the first of at most `threads` threads that is free: body(task, thread).
void parallel_tasks(std::int64_t count, int threads,
                    c10::function_ref<void(std::int64_t, int)> body);

}  // namespace trimtab::cpu
