#pragma once

#include <array>
#include <memory>
#include <string>

#include "core/file.h"
#include "kernels/call.h"
#include "memory/plan.h"

namespace trimtab {

/// The values of the symbols while a segment runs.
struct Sizes {
  int64_t tokens = 0;
  int64_t supervised = 0;
  int64_t rows = 0;
  int64_t sequence_tokens = 0;
  int64_t keys = 0;
  int64_t window_keys = 0;
  int64_t window_span = 0;
  int64_t halo = 0;
  std::array<int64_t, kStarts> starts = {};
};

/// Paths of empty files that hold the arenas which are shared or on disk. The data-parallel ranks
/// of a node name the same shared ones. Files without names, reached through /proc, cannot be left
/// behind.
struct ArenaFiles {
  std::string shared_host;
  std::string disk;
  std::string shared_disk;
};

/// All of a rank's planned memory and disk space, and where each view lies in it.
class Arenas {
 public:
  Arenas(const Program& program, const MemoryPlan& plan, int rank, const ArenaFiles& files);

  /// For a view in memory.
  [[nodiscard]] Matrix bind(const View& view, const Sizes& sizes) const;
  /// Where a GPU's memory is involved, this and the next only start on its `stream`.
  void copy(const View& from, const View& to, const Sizes& sizes, void* stream) const;
  /// Fills a buffer in memory with 0xFF, a NaN in each float dtype.
  void poison(BufferId buffer, void* stream) const;

 private:
  [[nodiscard]] int64_t present(Extent extent, const Sizes& sizes) const;
  [[nodiscard]] std::size_t arena_of(const View& view) const;
  [[nodiscard]] int64_t offset_of(const View& view, const Sizes& sizes) const;

  const Program& program_;
  const MemoryPlan& plan_;
  int rank_;
  std::array<std::unique_ptr<File>, kArenas> files_;
  std::array<std::shared_ptr<void>, kArenas> memory_;
  std::array<std::shared_ptr<void>, kArenas> pins_;
};

}  // namespace trimtab
