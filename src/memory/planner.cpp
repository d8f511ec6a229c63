#include "memory/planner.h"

#include <map>
#include <numeric>

#include "memory/offsets.h"
#include "ops/workspace.h"

namespace trimtab {
namespace {

using PurposeBytes = std::array<int64_t, kPurposes>;

int64_t total(const PurposeBytes& bytes) { return std::reduce(bytes.begin(), bytes.end()); }

/// The bottom of the arenas, where buffers lie one after another.
struct Stack {
  std::array<int64_t, kArenas> top{};
  PurposeBytes device_contents{};
};

/// Stacks the buffers of `scope` that the segment uses and that have no place yet.
void stack_buffers(const Program& program, const Segment& segment, Scope scope, Stack& stack,
                   MemoryPlan& plan) {
  for (const Op& op : segment.ops) {
    for_each_view(op, [&](const View& view) {
      const Buffer& buffer = program.buffer(view.buffer);
      int64_t& offset = plan.offsets[index_of(view.buffer)];
      if (buffer.scope != scope || offset != kUnplaced) return;
      offset = stack.top[index_of(buffer.arena)];
      stack.top[index_of(buffer.arena)] += round_up(buffer.bytes(), kAlignment);
      if (buffer.arena == Arena::Device)
        stack.device_contents[index_of(buffer.purpose)] += buffer.bytes();
    });
  }
}

/// The first and last op, its release, that touch each of the segment's own buffers in an arena.
std::map<BufferId, Request> lifetimes(const Program& program, const Segment& segment, Arena arena) {
  std::map<BufferId, Request> found;
  int64_t time = 0;
  for (const Op& op : segment.ops) {
    for_each_view(op, [&](const View& view) {
      const Buffer& buffer = program.buffer(view.buffer);
      if (buffer.scope != Scope::Segment || buffer.arena != arena) return;
      found.try_emplace(view.buffer, Request{buffer.bytes(), time, time}).first->second.last = time;
    });
    ++time;
  }
  return found;
}

/// What is alive, on top of `contents`, when most is.
PurposeBytes fullest_moment(const Program& program, const std::map<BufferId, Request>& lives,
                            PurposeBytes contents) {
  std::map<int64_t, PurposeBytes> changes;
  for (const auto& [id, life] : lives) {
    const std::size_t purpose = index_of(program.buffer(id).purpose);
    changes[life.first][purpose] += life.bytes;
    changes[life.last + 1][purpose] -= life.bytes;
  }
  PurposeBytes fullest = contents;
  for (const auto& [time, change] : changes) {
    for (std::size_t i = 0; i < kPurposes; ++i) contents[i] += change[i];
    if (total(contents) > total(fullest)) fullest = contents;
  }
  return fullest;
}

void pack_segment(const Program& program, const Segment& segment, const Stack& stack,
                  MemoryPlan& plan) {
  PhaseMemory& phase = plan.phases[index_of(segment.phase)];
  for (const Arena arena : {Arena::Device, Arena::Host, Arena::Disk}) {
    const std::map<BufferId, Request> lives = lifetimes(program, segment, arena);
    std::vector<Request> requests;
    requests.reserve(lives.size());
    for (const auto& [id, life] : lives) requests.push_back(life);
    const std::vector<int64_t> offsets = assign_offsets(requests);

    int64_t& reach = phase.arena_bytes[index_of(arena)];
    std::size_t i = 0;
    for (const auto& [id, life] : lives) {
      const int64_t offset = stack.top[index_of(arena)] + offsets[i++];
      plan.offsets[index_of(id)] = offset;
      reach = std::max(reach, offset + round_up(life.bytes, kAlignment));
    }
    if (arena == Arena::Device) {
      const PurposeBytes fullest = fullest_moment(program, lives, stack.device_contents);
      if (total(fullest) > total(phase.purpose_bytes)) phase.purpose_bytes = fullest;
    }
  }
}

}  // namespace

MemoryPlan plan_memory(const Program& program) {
  MemoryPlan plan;
  plan.offsets.assign(program.buffers.size(), kUnplaced);

  Stack run;
  int64_t library_bytes = 0;
  for (const Segment& segment : program.segments) {
    stack_buffers(program, segment, Scope::Run, run, plan);
    for (const Op& op : segment.ops) {
      library_bytes =
          std::max(library_bytes, workspace_of(op, program.target_of(op)).library_bytes);
    }
  }
  for (const Phase phase : {Phase::Load, Phase::Train, Phase::Eval, Phase::Save}) {
    Stack step = run;
    for (const Segment& segment : program.segments) {
      if (segment.phase == phase) stack_buffers(program, segment, Scope::Step, step, plan);
    }
    // The arena is held whole, so the library's most must fit beside the arena's most, whichever
    // phases the two come from.
    plan.phases[index_of(phase)] = {step.top, library_bytes, step.device_contents};
    for (const Segment& segment : program.segments) {
      if (segment.phase == phase) pack_segment(program, segment, step, plan);
    }
  }
  return plan;
}

}  // namespace trimtab
