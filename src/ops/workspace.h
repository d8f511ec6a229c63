#pragma once

// The memory that an op needs besides its operands. Kernels tile their work by the constants here
// and check each tile against the scratch that they were given.

#include <string_view>
#include <vector>

#include "ops/op.h"

namespace trimtab {

namespace tile {

/// The aten set runs a matmul, and widens narrow operands to fp32, in tiles of at most M by K, K by
/// N and M by N. Those of the cpu set are in cpu_tiles.h.
inline constexpr int64_t kGemmM = 2048;
inline constexpr int64_t kGemmN = 1024;
inline constexpr int64_t kGemmK = 2048;
/// The aten set works on this many rows, or elements of a flat buffer, at once.
inline constexpr int64_t kAtenRows = 256;
inline constexpr int64_t kAtenElements = 1024 * 1024;
/// On a GPU its blocks, of either kind, have about this many elements: enough to hide a launch.
inline constexpr int64_t kGpuElements = 4 * 1024 * 1024;
/// The cuda set sums columns in at most this many runs of rows, and keeps their sums in a block.
inline constexpr int64_t kPartialSums = 128;
/// Elements in the staging buffer of a load, a store, or a reduction over Gloo.
inline constexpr int64_t kStaging = 1024 * 1024;

/// Tokens whose logits exist at once. Each chunk reads the whole head twice, so chunks stay large.
constexpr int64_t logit_rows(int64_t vocabulary, Device device = Device::Cpu) {
  if (device == Device::Cuda) return vocabulary <= 163840 ? 1024 : 512;
  return vocabulary <= 65536 ? 512 : 256;
}

/// Rows of logits are padded: vocabularies tend to be multiples of 1,024, and rows a whole number
/// of pages apart would compete for the same cache sets.
constexpr int64_t logit_stride(int64_t vocabulary) { return round_up(vocabulary, 32) + 16; }

}  // namespace tile

/// The part of each op's library bytes on a GPU that ATen keeps between ops: cuBLAS's workspace (32
/// MiB), the caching allocator's segments for small tensors (12), and its least for large ones
/// (20).
inline constexpr int64_t kGpuLibraryReserve = int64_t{64} * 1024 * 1024;

/// Whether a GPU multiplies these dtypes as they are. Other mixes are widened in tiles.
constexpr bool gpu_multiplies(DType a, DType b, DType out) {
  return a == b && (out == a || out == DType::F32);
}

struct ScratchPart {
  std::string_view name;
  int64_t floats;  ///< 0 if this op has no use for the part.
};

struct Workspace {
  std::vector<ScratchPart> scratch;  ///< Planned in the arena.
  int64_t library_bytes = 0;         ///< The most that ATen allocates for itself during the op.
};

/// On a GPU the aten and cuda sets have the same workspace, so that either can replace the other.
Workspace workspace_of(const Op& op, const Target& target);

namespace ops {

/// Whether the workspace is that of the aten set.
constexpr bool is_aten(const Target& target) {
  return target.device == Device::Cuda || target.kernels == Kernels::Aten;
}

/// A part of which each thread has a share, on cache lines of its own.
constexpr int64_t shares(int64_t threads, int64_t floats) { return threads * round_up(floats, 16); }

/// What ATen's allocator gives out for a tensor, at most.
int64_t tensor_bytes(int64_t bytes, Device device);

/// The rows of `like` that the aten set works on at once, and the same for a flat buffer.
int64_t block_rows(const View& like, Device device);
int64_t block_elements(Device device);

/// Room for the aten set's fp32 copies of a block.
template <class T>
struct Blocks {
  T first = part<T>("block");
  T second = part<T>("block");
  T third = part<T>("block");
  T fourth = part<T>("block");
};

/// So many blocks of the rows of `like`, or of its elements. The cpu set gets none.
Blocks<int64_t> row_blocks(int count, const View& like, const Target& target);
Blocks<int64_t> flat_blocks(int count, const View& like, const Target& target);

}  // namespace ops
}  // namespace trimtab
