#include "runtime/arena.h"

#include <sys/mman.h>

#include "core/dtype.h"
#include "core/text.h"
#include "kernels/cpu/parallel.h"
#include "trimtab/error.h"

namespace trimtab {

std::shared_ptr<void> map_memory(std::int64_t bytes, const File* shared) {
  constexpr int kAccess = PROT_READ | PROT_WRITE;
  const auto size = static_cast<std::size_t>(bytes);
  void* mapped = shared == nullptr
                     ? mmap(nullptr, size, kAccess, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0)
                     : mmap(nullptr, size, kAccess, MAP_SHARED, shared->descriptor(), 0);
  if (mapped == MAP_FAILED) {
    throw OutOfMemory(cat("the system refused the planned ", bytes / 1024 / 1024,
                          " MiB; set device_memory to what it allows"));
  }
  madvise(mapped, size, MADV_HUGEPAGE);  // only a hint: small pages work too
  constexpr int64_t kPage = 4096;
  cpu::parallel_ranges(ceil_div(bytes, kPage), kPage, [mapped](int64_t begin, int64_t end) {
    for (int64_t page = begin; page < end; ++page) static_cast<char*>(mapped)[page * kPage] = 0;
  });
  return {mapped, [size](void* data) { munmap(data, size); }};
}

}  // namespace trimtab
