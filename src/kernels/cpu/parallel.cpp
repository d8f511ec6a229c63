#include "kernels/cpu/parallel.h"

#include <omp.h>

#include <exception>

namespace trimtab::cpu {

void parallel_ranges(std::int64_t count, std::int64_t cost,
                     c10::function_ref<void(std::int64_t, std::int64_t)> body) {
  constexpr std::int64_t kLeastWork = 16384;
  if (count < 2 || count * cost < kLeastWork || omp_in_parallel() != 0) {
    body(0, count);
    return;
  }
#pragma omp parallel default(none) shared(count, body)
  {
    const std::int64_t threads = omp_get_num_threads();
    const std::int64_t thread = omp_get_thread_num();
    body(count * thread / threads, count * (thread + 1) / threads);
  }
}

void parallel_tasks(std::int64_t count, int threads,
                    c10::function_ref<void(std::int64_t, int)> body) {
  if (count == 1) {
    body(0, 0);
    return;
  }
  std::exception_ptr failure;
#pragma omp parallel for schedule(dynamic) num_threads(threads) default(none) \
    shared(count, body, failure)
  for (std::int64_t task = 0; task < count; ++task) {
    try {
      body(task, omp_get_thread_num());
    } catch (...) {
#pragma omp critical
      failure = std::current_exception();
    }
  }
  if (failure) std::rethrow_exception(failure);
}

}  // namespace trimtab::cpu
