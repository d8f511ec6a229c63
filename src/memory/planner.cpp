#include "memory/planner.h"

#include <map>

#include "memory/offsets.h"
#include "ops/workspace.h"

namespace trimtab {
namespace {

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

/// Stacks the buffers that outlive a segment, and returns what each phase then packs its own on.
std::array<Stack, kPhases> stack_lasting(const Program& program, MemoryPlan& plan) {
  plan.offsets.assign(program.buffers.size(), kUnplaced);
  Stack run;
  for (const Segment& segment : program.segments)
    stack_buffers(program, segment, Scope::Run, run, plan);
  std::array<Stack, kPhases> stacks;
  stacks.fill(run);
  for (const Segment& segment : program.segments)
    stack_buffers(program, segment, Scope::Step, stacks[index_of(segment.phase)], plan);
  return stacks;
}

/// What is alive at each of the segment's ops, on top of `contents`.
std::vector<PurposeBytes> contents_by_op(const Program& program, const Segment& segment,
                                         const std::map<BufferId, Request>& lives,
                                         PurposeBytes contents) {
  std::vector<PurposeBytes> moments(segment.ops.size() + 1);  // at first, the changes
  for (const auto& [id, life] : lives) {
    const std::size_t purpose = index_of(program.buffer(id).purpose);
    moments[index_of(life.first)][purpose] += life.bytes;
    moments[index_of(life.last + 1)][purpose] -= life.bytes;
  }
  moments.pop_back();
  for (PurposeBytes& moment : moments) {
    for (std::size_t i = 0; i < kPurposes; ++i) contents[i] += moment[i];
    moment = contents;
  }
  return moments;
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
    if (arena != Arena::Device) continue;
    for (const PurposeBytes& moment :
         contents_by_op(program, segment, lives, stack.device_contents)) {
      if (total(moment) > total(phase.purpose_bytes)) phase.purpose_bytes = moment;
    }
  }
}

}  // namespace

MemoryPlan plan_memory(const Program& program) {
  int64_t library_bytes = 0;
  for (const Segment& segment : program.segments) {
    for (const Op& op : segment.ops) {
      library_bytes =
          std::max(library_bytes, workspace_of(op, program.target_of(op)).library_bytes);
    }
  }
  MemoryPlan plan;
  const std::array<Stack, kPhases> stacks = stack_lasting(program, plan);
  // The arena is held whole, so the library's most must fit beside the arena's most, whichever
  // phases the two come from.
  for (std::size_t i = 0; i < kPhases; ++i)
    plan.phases[i] = {stacks[i].top, library_bytes, stacks[i].device_contents};
  for (const Segment& segment : program.segments)
    pack_segment(program, segment, stacks[index_of(segment.phase)], plan);
  return plan;
}

std::vector<PurposeBytes> device_contents(const Program& program, const Segment& segment) {
  MemoryPlan plan;
  return contents_by_op(program, segment, lifetimes(program, segment, Arena::Device),
                        stack_lasting(program, plan)[index_of(segment.phase)].device_contents);
}

}  // namespace trimtab
