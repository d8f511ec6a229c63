#include "runtime/gpu_memory.h"

#include <c10/core/CachingDeviceAllocator.h>

#include <vector>

#include "core/text.h"
#include "kernels/driver.h"
#include "kernels/gpu.h"
#include "trimtab/error.h"

namespace trimtab::gpu {
namespace {

using std::int64_t;

constexpr int64_t kMib = int64_t{1024} * 1024;

c10::DeviceAllocator& allocator() { return *c10::getDeviceAllocator(c10::kCUDA); }

}  // namespace

std::shared_ptr<void> allocate(int64_t bytes) {
  try {
    const auto owner =
        std::make_shared<c10::DataPtr>(allocator().allocate(static_cast<std::size_t>(bytes)));
    return {owner, owner->get()};
  } catch (const c10::OutOfMemoryError&) {
    const Usage now = usage();
    throw OutOfMemory(cat("the GPU refused the planned ", bytes / kMib, " MiB, with ",
                          (now.total - now.used) / kMib,
                          " MiB free; stop what else runs on it, or lower device_memory"));
  }
}

/// The limits behind the pieces come from users' reports, not from NVIDIA: see
/// https://github.com/vllm-project/vllm/issues/51080 and
/// https://github.com/sgl-project/sglang/pull/36798.
std::shared_ptr<void> pin(void* data, int64_t bytes) {
  constexpr unsigned kPortable = 1;
  const driver::Function<void*, std::size_t, unsigned> register_host("cuMemHostRegister_v2");
  const auto unregister = reinterpret_cast<int (*)(void*)>(driver::find("cuMemHostUnregister"));
  const auto pieces = std::make_shared<std::vector<std::shared_ptr<void>>>();
  try {
    for_pinned_pieces(data, data, bytes, [&](int64_t offset, int64_t count) {
      void* piece = static_cast<char*>(data) + offset;
      register_host(piece, static_cast<std::size_t>(count), kPortable);
      pieces->emplace_back(piece, unregister);
    });
  } catch (const Error& error) {
    throw OutOfMemory(cat("the system refused to pin the planned ", bytes / kMib,
                          " MiB of host memory (", error.what(),
                          "); raise `ulimit -l`, or offload less to cpu"));
  }
  return pieces;
}

void copy(void* to, const void* from, int64_t bytes, void* stream) {
  static const driver::Function<void*, const void*, std::size_t, void*> start("cuMemcpyAsync");
  for_pinned_pieces(to, from, bytes, [&](int64_t offset, int64_t count) {
    start(static_cast<char*>(to) + offset, static_cast<const char*>(from) + offset,
          static_cast<std::size_t>(count), stream);
  });
}

void fill(void* data, unsigned char value, int64_t bytes, void* stream) {
  static const driver::Function<void*, unsigned char, std::size_t, void*> start("cuMemsetD8Async");
  start(data, value, static_cast<std::size_t>(bytes), stream);
}

Usage usage() {
  const auto index = static_cast<c10::DeviceIndex>(current_gpu());
  const auto [free, total] = allocator().getMemoryInfo(index);
  const auto all = static_cast<std::size_t>(c10::CachingAllocator::StatType::AGGREGATE);
  const c10::CachingAllocator::Stat reserved =
      allocator().getDeviceStats(index).reserved_bytes[all];
  allocator().resetPeakStats(index);
  const auto used = static_cast<int64_t>(total - free);
  return {static_cast<int64_t>(total), used, used - reserved.current + reserved.peak};
}

void release_cache() { allocator().emptyCache(); }

}  // namespace trimtab::gpu
