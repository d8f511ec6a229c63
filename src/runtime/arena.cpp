#include "runtime/arena.h"

#include <sys/mman.h>

#include "core/dtype.h"
#include "core/text.h"
#include "kernels/cpu/parallel.h"
#include "trimtab/error.h"

namespace trimtab {

ArenaMemory::ArenaMemory(std::int64_t bytes, const File* shared)
    : bytes_(static_cast<std::size_t>(bytes)) {
  if (bytes == 0) return;
  constexpr int kAccess = PROT_READ | PROT_WRITE;
  void* mapped = shared == nullptr
                     ? mmap(nullptr, bytes_, kAccess, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0)
                     : mmap(nullptr, bytes_, kAccess, MAP_SHARED, shared->descriptor(), 0);
  if (mapped == MAP_FAILED) {
    throw OutOfMemory(cat("the system refused the planned ", bytes / 1024 / 1024,
                          " MiB; set device_memory to what it allows"));
  }
  madvise(mapped, bytes_, MADV_HUGEPAGE);  // only a hint: small pages work too
  data_ = static_cast<std::byte*>(mapped);
  constexpr int64_t kPage = 4096;
  cpu::parallel_ranges(ceil_div(bytes, kPage), kPage, [this](int64_t begin, int64_t end) {
    for (int64_t page = begin; page < end; ++page) data_[page * kPage] = std::byte{0};
  });
}

ArenaMemory::~ArenaMemory() {
  if (data_ != nullptr) munmap(data_, bytes_);
}

}  // namespace trimtab
