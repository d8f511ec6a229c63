#pragma once

#include <algorithm>
#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "ops/op.h"
#include "program/mesh.h"

namespace trimtab {

enum class Phase : std::uint8_t { Load, Train, Eval, Generate, Save };
inline constexpr std::size_t kPhases = 5;

/// The data-parallel ranks of a node have one copy of the shared arenas between them.
enum class Arena : std::uint8_t { Device, Host, SharedHost, Disk, SharedDisk };
inline constexpr std::size_t kArenas = 5;

constexpr bool is_shared(Arena arena) {
  return arena == Arena::SharedHost || arena == Arena::SharedDisk;
}

/// Device, Host or Disk, whether shared or not.
constexpr Arena medium_of(Arena arena) {
  if (!is_shared(arena)) return arena;
  return arena == Arena::SharedHost ? Arena::Host : Arena::Disk;
}

/// How long a buffer keeps its contents.
enum class Scope : std::uint8_t {
  Segment,  ///< From its first write to its release, within one segment.
  Step,     ///< Through one pass over a phase. The phase's first segment writes it.
  Run,      ///< Always. The load phase writes it.
};

/// What reports file a buffer under.
enum class Purpose : std::uint8_t { Weights, Gradients, Optimizer, Activations, Logits, Scratch };
inline constexpr std::size_t kPurposes = 6;

constexpr std::string_view name_of(Phase phase) {
  constexpr std::string_view kNames[] = {"load", "train", "eval", "generate", "save"};
  return kNames[index_of(phase)];
}

constexpr std::string_view name_of(Purpose purpose) {
  constexpr std::string_view kNames[] = {"weights",     "gradients", "optimizer",
                                         "activations", "logits",    "scratch"};
  return kNames[index_of(purpose)];
}

/// Memory with a name and a size, but no address until it is planned.
struct Buffer {
  std::string name;
  DType dtype = DType::F32;
  Extent rows{1};
  int64_t width = 0;
  Purpose purpose = Purpose::Activations;
  Scope scope = Scope::Segment;
  Arena arena = Arena::Device;

  [[nodiscard]] int64_t bytes() const { return rows.capacity * width * size_of(dtype); }
};

/// Begins the names of the segments that work on a tile of a long row.
inline constexpr const char* kTilePrefix = "tile.";

/// Straight-line ops that are run, repeated or skipped as a whole.
struct Segment {
  Phase phase;
  std::string name;
  std::vector<Op> ops;
};

/// A whole job as plain data. Segments are in the order of their phases.
///
/// It is the same on every rank, so all ranks have one memory plan and one order of collectives.
struct Program {
  Target target;
  DeviceMesh mesh;
  /// Treats a CPU's device arena as a GPU's, which only copies reach: a rehearsal of its program.
  bool simulates_gpu = false;
  std::vector<Buffer> buffers;
  std::vector<Segment> segments;

  [[nodiscard]] const Buffer& buffer(BufferId id) const { return buffers[index_of(id)]; }
  [[nodiscard]] Arena medium(const View& view) const {
    return medium_of(buffer(view.buffer).arena);
  }

  /// Those that reports show: all but for Generate, unless the job has that.
  [[nodiscard]] std::vector<Phase> phases() const {
    using enum Phase;
    if (std::ranges::count(segments, Generate, &Segment::phase) == 0)
      return {Load, Train, Eval, Save};
    return {Load, Train, Eval, Generate, Save};
  }

  [[nodiscard]] bool host_reaches_device() const {
    return target.device == Device::Cpu && !simulates_gpu;
  }

  /// Where files are read to and written from, and the training loop's numbers lie. On a CPU that
  /// is the device arena, whose space for activations they then share.
  [[nodiscard]] Arena io_arena() const {
    return host_reaches_device() ? Arena::Device : Arena::Host;
  }

  /// Whether it is the host that does an op's work, whatever the device is.
  [[nodiscard]] bool runs_on_host(const Op& op) const {
    return op.spec->runner == Runner::Host ||
           std::ranges::none_of(op.operands, [&](const View& view) {
             return view && medium(view) == Arena::Device;
           });
  }

  /// The cpu set does that work.
  [[nodiscard]] Target target_of(const Op& op) const {
    return runs_on_host(op) ? Target{Device::Cpu, Kernels::Cpu, target.threads} : target;
  }
};

/// Compute waits for the collectives of a tensor, expert or context group in any case. On its own
/// stream they do not queue behind the prefetches of the data axis.
constexpr Stream stream_along(Axis axis) {
  return axis == Axis::Tensor || axis == Axis::KeyValue || axis == Axis::Expert ||
                 axis == Axis::Context
             ? Stream::Compute
             : Stream::Communication;
}

/// Calls `visit` with each operand and scratch view that the op has.
template <class Visit>
void for_each_view(const Op& op, const Visit& visit) {
  for (const View& view : op.operands) {
    if (view) visit(view);
  }
  for (const View& view : op.scratch) {
    if (view) visit(view);
  }
}

/// The view of all of a buffer.
inline View whole(const Program& program, BufferId id) {
  const Buffer& buffer = program.buffer(id);
  return {id, buffer.dtype, 0, buffer.rows, buffer.width, buffer.width};
}

}  // namespace trimtab
