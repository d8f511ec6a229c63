#include "program/verifier.h"

#include <algorithm>
#include <map>
#include <optional>
#include <utility>

#include "core/text.h"
#include "ops/table.h"
#include "ops/workspace.h"
#include "trimtab/error.h"

namespace trimtab {
namespace {

/// The parts of a buffer's width that hold a value.
class Written {
 public:
  void add(const View& view) {
    const std::pair interval{view.offset, view.offset + view.span()};
    intervals_.insert(std::ranges::upper_bound(intervals_, interval), interval);
  }

  [[nodiscard]] bool covers(const View& view) const {
    int64_t reached = view.offset;
    for (const auto& [begin, end] : intervals_) {
      if (begin <= reached) reached = std::max(reached, end);
    }
    return reached >= view.offset + view.span();
  }

 private:
  std::vector<std::pair<int64_t, int64_t>> intervals_;
};

struct BufferState {
  Written written;
  const Segment* first_used_in = nullptr;
  bool released = false;
};

struct Use {
  View view;
  Access access;
};

std::vector<Use> uses_of(const Op& op) {
  std::vector<Use> uses;
  for (std::size_t i = 0; i < op.operands.size(); ++i) {
    if (op.operands[i]) uses.push_back({op.operands[i], spec_of(op.kind).operands[i].access});
  }
  for (const View& view : op.scratch) {
    if (view) uses.push_back({view, Access::Write});
  }
  return uses;
}

class Verifier {
 public:
  explicit Verifier(const Program& program) : program_(program), states_(program.buffers.size()) {}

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
                ? cat(", op ", position, " (", spec_of(segment.ops[position].kind).name, ")")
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
    check_scratch(op);
    const std::vector<Use> uses = uses_of(op);
    for (const Use& use : uses) {
      check_bounds(use.view);
      check_alive(use.view.buffer);
      check_no_conflict(use);
      if (reads(use.access) && !state(use.view.buffer).written.covers(use.view)) {
        reject(use.view.buffer, "is read before it is written");
      }
    }
    for (const Use& use : uses) {
      if (use.access == Access::Write && write_always_precedes_reads(use.view.buffer)) {
        state(use.view.buffer).written.add(use.view);
      }
    }
    check_one_arena(op, uses);
    if (op.kind == OpKind::Release) release(op.operands[0].buffer);
    track_flight(op, uses);
  }

  void check_scratch(const Op& op) const {
    const std::vector<ScratchPart> parts = workspace_of(op, program_.target).scratch;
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
            ? buffer.rows.capacity == 1 && view.rows.fixed() && view.stride == view.cols
            : view.rows == buffer.rows && view.stride == buffer.width;
    if (!laid_out) reject(view.buffer, "is viewed with other rows or another stride");
    if (view.offset < 0 || view.span() <= 0 || view.offset + view.span() > buffer.width) {
      reject(view.buffer, "is viewed outside its bounds");
    }
  }

  /// A CPU can reach every arena, so without this rule a missing copy would show only on a GPU.
  void check_one_arena(const Op& op, const std::vector<Use>& uses) const {
    if (op.stream != Stream::Compute || spec_of(op.kind).runner != Runner::Kernel) return;
    for (const Use& use : uses) {
      if (program_.buffer(use.view.buffer).arena != program_.buffer(uses[0].view.buffer).arena) {
        reject(use.view.buffer, "is in another arena than the op's first operand");
      }
    }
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

  void check_no_conflict(const Use& use) const {
    for (const auto& [ticket, uses] : in_flight_) {
      for (const Use& other : uses) {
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
    if (op.kind == OpKind::Await) {
      if (in_flight_.erase(op.ticket) == 0) {
        throw InvalidProgram(cat("ticket ", op.ticket, " is not in flight"));
      }
    } else if (op.stream != Stream::Compute && !in_flight_.emplace(op.ticket, uses).second) {
      throw InvalidProgram(cat("ticket ", op.ticket, " is already in flight"));
    }
  }

  void check_end_of_segment() {
    if (!in_flight_.empty()) {
      throw InvalidProgram(cat("ticket ", in_flight_.begin()->first, " is never awaited"));
    }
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
  std::map<int, std::vector<Use>> in_flight_;
  const Segment* segment_ = nullptr;
  bool starts_phase_ = false;
};

}  // namespace

void verify(const Program& program) { Verifier(program).run(); }

}  // namespace trimtab
