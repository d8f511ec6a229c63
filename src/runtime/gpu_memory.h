#pragma once

// A GPU's memory, and host memory that it can reach. All of it is of the thread's current GPU.

#include <algorithm>
#include <cstdint>
#include <memory>

namespace trimtab::gpu {

/// From ATen's allocator, so that its counts include it. Throws OutOfMemory.
std::shared_ptr<void> allocate(std::int64_t bytes);

/// Host memory is pinned in pieces that end where an address is a multiple of this, as the driver
/// refuses 512 GiB in one call. It also refuses a copy that spans two pieces.
inline constexpr std::int64_t kPinnedPiece = std::int64_t{4} * 1024 * 1024 * 1024;

/// Calls `body(offset, count)` for each run of `bytes` that lies in one piece, from both addresses.
template <class Body>
void for_pinned_pieces(const void* first, const void* second, std::int64_t bytes,
                       const Body& body) {
  for (std::int64_t done = 0; done < bytes;) {
    const auto room = [&](const void* start) {
      return kPinnedPiece - (reinterpret_cast<std::intptr_t>(start) + done) % kPinnedPiece;
    };
    const std::int64_t count = std::min({bytes - done, room(first), room(second)});
    body(done, count);
    done += count;
  }
}

/// Keeps host memory pinned while the result lives: only then are copies asynchronous.
std::shared_ptr<void> pin(void* data, std::int64_t bytes);

/// Both start on a stream, and return at once. One side of the copy may be pinned host memory.
void copy(void* to, const void* from, std::int64_t bytes, void* stream);
void fill(void* data, unsigned char value, std::int64_t bytes, void* stream);

struct Usage {
  std::int64_t total;
  std::int64_t used;  ///< By all processes, as the driver counts.
  /// The same when ATen's allocator held its most, since the last reading. The driver keeps no
  /// peak.
  std::int64_t peak;
};

Usage usage();

/// Gives the driver back what ATen's allocator holds unused.
void release_cache();

}  // namespace trimtab::gpu
