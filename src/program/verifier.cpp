#include "program/verifier.h"

#include <algorithm>
#include <map>
#include <optional>
#include <utility>

#include "core/text.h"
#include "ops/kinds/control.h"
#include "ops/op.h"
#include "ops/workspace.h"
#include "program/rank_rules.h"
#include "program/uses.h"
#include "trimtab/error.h"

namespace trimtab {
namespace {

struct BufferState {
  Written written;
  const Segment* first_used_in = nullptr;
  bool released = false;
};

struct Flight {
  Stream stream;
  std::vector<Use> uses;
};

class Verifier {
 public:
  explicit Verifier(const Program& program)
      : program_(program), states_(program.buffers.size()), ranks_(program) {}

  void run() {
    std::optional<Phase> previous;
    for (const Segment& segment : program_.segments) {
      segment_ = &segment;
      starts_phase_ = previous != segment.phase;
      std::size_t position = 0;
      try {
        if (previous > segment.phase) throw InvalidProgram("the phases are out of order");
        for (; position < segment.ops.size(); ++position) check(segment.ops[position]);
        check_end_of_segment();
      } catch (const InvalidProgram& error) {
        const std::string place =
            position < segment.ops.size()
                ? cat(", op ", position, " (", segment.ops[position].spec->name, ")")
                : "";
        throw InvalidProgram(
            cat(name_of(segment.phase), ".", segment.name, place, ": ", error.what()));
      }
      previous = segment.phase;
    }
  }

 private:
  [[noreturn]] void reject(BufferId id, std::string_view problem) const {
    throw InvalidProgram(cat(program_.buffer(id).name, " ", problem));
  }

  void check(const Op& op) {
    check_signature(op);
    const std::vector<Use> uses = uses_of(op);
    for (const Use& use : uses) check_bounds(use.view);
    check_scratch(op);
    for (const Use& use : uses) {
      check_alive(use.view.buffer);
      check_no_conflict(use, op.stream);
      if (reads(use.access) && !state(use.view.buffer).written.covers(use.view)) {
        reject(use.view.buffer, "is read before it is written");
      }
    }
    for (const Use& use : uses) {
      if (use.access == Access::Write && write_always_precedes_reads(use.view.buffer)) {
        state(use.view.buffer)
            .written.add(use.view, is_shared(program_.buffer(use.view.buffer).arena));
      }
    }
    check_media(op, uses);
    ranks_.check(op, uses, !in_flight_.empty());
    if (op.is<ops::Release>()) release(op.as<ops::Release>().buffer.buffer);
    track_flight(op, uses);
  }

  void check_scratch(const Op& op) const {
    const std::vector<ScratchPart> parts = workspace_of(op, program_.target_of(op)).scratch;
    if (parts.size() != op.scratch.size()) {
      throw InvalidProgram(
          cat("expected ", parts.size(), " scratch parts, got ", op.scratch.size()));
    }
    for (std::size_t i = 0; i < parts.size(); ++i) {
      const View& view = op.scratch[i];
      const int64_t floats =
          view && view.dtype == DType::F32 && view.rows.fixed() ? view.span() : 0;
      if (floats < parts[i].floats) {
        throw InvalidProgram(cat("scratch ", parts[i].name, ": expected ", parts[i].floats,
                                 " floats, got ", floats));
      }
      const auto overlaps = [&](const Use& use) { return use.view.overlaps(view); };
      if (view && std::ranges::count_if(uses_of(op), overlaps) > 1) {
        throw InvalidProgram(cat("scratch ", parts[i].name, " overlaps another view"));
      }
    }
  }

  void check_bounds(const View& view) const {
    if (view.buffer < 0 || index_of(view.buffer) >= program_.buffers.size()) {
      throw InvalidProgram(cat("there is no buffer ", view.buffer));
    }
    const Buffer& buffer = program_.buffer(view.buffer);
    if (view.dtype != buffer.dtype) reject(view.buffer, "is viewed as another dtype");
    const bool laid_out =
        buffer.rows.fixed()
            ? buffer.rows.capacity == 1 && view.rows.fixed() && view.start == Start::None &&
                  view.stride == view.cols
            : view.stride == buffer.width &&
                  (view.start == Start::None ? view.rows == buffer.rows
                                             : view.rows.capacity <= buffer.rows.capacity);
    if (!laid_out) reject(view.buffer, "is viewed with other rows or another stride");
    if (view.offset < 0 || view.span() <= 0 || view.parts < 1 || view.part_stride < 0 ||
        view.reach() > buffer.width) {
      reject(view.buffer, "is viewed outside its bounds");
    }
  }

  /// A CPU can reach every arena, so without this rule a missing copy would show only on a GPU.
  void check_media(const Op& op, const std::vector<Use>& uses) const {
    const Runner runner = op.spec->runner;
    if (runner == Runner::Executor) return;
    const auto on_disk = [&](const Use& use) { return program_.medium(use.view) == Arena::Disk; };
    for (const Use& use : uses) {
      const Arena medium = program_.medium(use.view);
      const bool like_first = medium == program_.medium(uses[0].view);
      if (medium == Arena::Disk &&
          (runner != Runner::Arenas || (like_first && &use != uses.data())))
        reject(use.view.buffer, "is on disk, where only a copy from or to memory can reach it");
      if (!program_.host_reaches_device() && medium == Arena::Device &&
          (runner == Runner::Host || std::ranges::any_of(uses, on_disk)))
        reject(use.view.buffer, "is on the device, where the host cannot read or write it");
      if (runner == Runner::Kernel && !like_first)
        reject(use.view.buffer, "is in another arena than the op's first operand");
      if (runner == Runner::Ranks && medium != Arena::Device)
        reject(use.view.buffer, "is sent, but is not on the device");
    }
    if (runner == Runner::Host && op.stream != Stream::Compute)
      throw InvalidProgram("it must run on the compute stream");
  }

  void check_alive(BufferId id) {
    BufferState& buffer = state(id);
    if (buffer.released) reject(id, "is used after its release");
    if (buffer.first_used_in == nullptr) buffer.first_used_in = segment_;
    if (program_.buffer(id).scope == Scope::Step &&
        buffer.first_used_in->phase != segment_->phase) {
      reject(id, "lives for a step, but is used in two phases");
    }
  }

  /// A write in a segment that may be skipped cannot vouch for a later segment's read.
  [[nodiscard]] bool write_always_precedes_reads(BufferId id) const {
    const Scope scope = program_.buffer(id).scope;
    if (scope == Scope::Run) return segment_->phase == Phase::Load;
    return scope == Scope::Segment || starts_phase_;
  }

  void release(BufferId id) {
    if (program_.buffer(id).scope != Scope::Segment)
      reject(id, "outlives its segment, but is released");
    state(id).released = true;
  }

  void check_no_conflict(const Use& use, Stream stream) const {
    for (const auto& [ticket, flight] : in_flight_) {
      if (flight.stream == stream) continue;
      for (const Use& other : flight.uses) {
        const bool conflict =
            use.access == Access::None
                ? use.view.buffer == other.view.buffer
                : use.view.overlaps(other.view) && (writes(use.access) || writes(other.access));
        if (conflict)
          reject(use.view.buffer, cat("is touched while ticket ", ticket, " is in flight"));
      }
    }
  }

  void track_flight(const Op& op, const std::vector<Use>& uses) {
    if (op.is<ops::Await>()) {
      if (in_flight_.erase(op.ticket) == 0) {
        throw InvalidProgram(cat("ticket ", op.ticket, " is not in flight"));
      }
    } else if (op.stream != Stream::Compute &&
               !in_flight_.emplace(op.ticket, Flight{op.stream, uses}).second) {
      throw InvalidProgram(cat("ticket ", op.ticket, " is already in flight"));
    }
  }

  void check_end_of_segment() {
    if (!in_flight_.empty()) {
      throw InvalidProgram(cat("ticket ", in_flight_.begin()->first, " is never awaited"));
    }
    ranks_.end_segment();
    for (BufferId id = 0; index_of(id) < states_.size(); ++id) {
      const bool local = program_.buffer(id).scope == Scope::Segment;
      if (local && state(id).first_used_in != nullptr && !state(id).released) {
        reject(id, "is not released in its segment");
      }
    }
  }

  BufferState& state(BufferId id) { return states_[index_of(id)]; }

  const Program& program_;
  std::vector<BufferState> states_;
  std::map<int, Flight> in_flight_;
  RankRules ranks_;
  const Segment* segment_ = nullptr;
  bool starts_phase_ = false;
};

}  // namespace

void verify(const Program& program) { Verifier(program).run(); }

}  // namespace trimtab
