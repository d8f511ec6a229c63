#include "memory/overlap_checker.h"

#include <iterator>
#include <map>

#include "core/text.h"
#include "ops/kinds/control.h"
#include "trimtab/error.h"

namespace trimtab {
namespace {

/// The buffers that hold a value at one moment of a phase.
class Occupancy {
 public:
  Occupancy(const Program& program, const MemoryPlan& plan, Phase phase)
      : program_(program), plan_(plan), phase_(phase) {}

  void occupy(BufferId id) {
    const Buffer& buffer = program_.buffer(id);
    auto& live = live_[index_of(buffer.arena)];
    const int64_t begin = plan_.offsets[index_of(id)];
    const int64_t end = begin + buffer.bytes();
    if (begin < 0) reject(id, "has no place");
    if (begin % kAlignment != 0) reject(id, "is misaligned");
    if (end > plan_.phases[index_of(phase_)].arena_bytes[index_of(buffer.arena)]) {
      reject(id, "ends beyond the planned peak");
    }
    const auto above = live.lower_bound(begin);
    if (above != live.end() && above->second == id) return;
    if (above != live.end() && above->first < end) reject_overlap(id, above->second);
    if (above != live.begin()) {
      const auto& [below_begin, below] = *std::prev(above);
      if (below_begin + program_.buffer(below).bytes() > begin) reject_overlap(id, below);
    }
    live.emplace(begin, id);
  }

  void vacate(BufferId id) {
    live_[index_of(program_.buffer(id).arena)].erase(plan_.offsets[index_of(id)]);
  }

 private:
  [[noreturn]] void reject(BufferId id, std::string_view problem) const {
    throw InvalidProgram(cat(name_of(phase_), " phase: ", program_.buffer(id).name, " ", problem));
  }

  [[noreturn]] void reject_overlap(BufferId id, BufferId other) const {
    reject(id, cat("overlaps ", program_.buffer(other).name));
  }

  const Program& program_;
  const MemoryPlan& plan_;
  Phase phase_;
  std::array<std::map<int64_t, BufferId>, kArenas> live_;
};

void check_phase(const Program& program, const MemoryPlan& plan, Phase phase) {
  Occupancy occupancy(program, plan, phase);
  for (const Segment& segment : program.segments) {
    for (const Op& op : segment.ops) {
      for_each_view(op, [&](const View& view) {
        const Scope scope = program.buffer(view.buffer).scope;
        if (scope == Scope::Run || (scope == Scope::Step && segment.phase == phase)) {
          occupancy.occupy(view.buffer);
        }
      });
    }
  }
  for (const Segment& segment : program.segments) {
    if (segment.phase != phase) continue;
    for (const Op& op : segment.ops) {
      for_each_view(op, [&](const View& view) { occupancy.occupy(view.buffer); });
      if (op.is<ops::Release>()) occupancy.vacate(op.as<ops::Release>().buffer.buffer);
    }
  }
}

}  // namespace

void check_overlaps(const Program& program, const MemoryPlan& plan) {
  if (plan.offsets.size() != program.buffers.size()) {
    throw InvalidProgram("the plan is for another program");
  }
  for (const Phase phase : program.phases()) check_phase(program, plan, phase);
}

}  // namespace trimtab
