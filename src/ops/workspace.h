#pragma once

// The memory that an op needs besides its operands. Kernels tile their work by the constants here
// and check each tile against the scratch that they were given.

#include <string_view>
#include <vector>

#include "ops/op.h"

namespace trimtab {

namespace tile {

/// A matmul runs, and widens narrow operands to fp32, in tiles of at most M by K, K by N and M by
/// N.
inline constexpr int64_t kGemmM = 2048;
inline constexpr int64_t kGemmN = 1024;
inline constexpr int64_t kGemmK = 2048;
/// Queries whose attention scores exist at once, on each thread of the cpu set.
inline constexpr int64_t kQueries = 64;
/// The aten set works on this many rows, or elements of a flat buffer, at once.
inline constexpr int64_t kAtenRows = 256;
inline constexpr int64_t kAtenElements = 1024 * 1024;
/// Elements in the staging buffer of a load, a store, or a reduction over Gloo.
inline constexpr int64_t kStaging = 1024 * 1024;

/// Tokens whose logits exist at once. Each chunk reads the whole head twice, so chunks stay large.
constexpr int64_t logit_rows(int64_t vocabulary) { return vocabulary <= 65536 ? 512 : 256; }

/// Rows of logits are padded: vocabularies tend to be multiples of 1,024, and rows a whole number
/// of pages apart would compete for the same cache sets.
constexpr int64_t logit_stride(int64_t vocabulary) { return round_up(vocabulary, 32) + 16; }

}  // namespace tile

inline constexpr std::size_t kMostScratch = 9;

struct ScratchPart {
  std::string_view name;
  int64_t floats;  ///< 0 if this op has no use for the part.
};

struct Workspace {
  std::vector<ScratchPart> scratch;  ///< Planned in the arena, in the order the kernel takes them.
  int64_t library_bytes = 0;         ///< The most that ATen allocates for itself during the op.
};

Workspace workspace_of(const Op& op, const Target& target);

}  // namespace trimtab
