#include "fit/budget.h"

#include <algorithm>
#include <array>
#include <set>
#include <tuple>

#include "fit/expert_work.h"
#include "ops/kinds/control.h"
#include "ops/workspace.h"

namespace trimtab {
namespace {

using ArenaBytes = std::array<int64_t, kArenas>;

/// Axes with the same ranks share one.
int communicator_count(const DeviceMesh& mesh) {
  std::set<std::tuple<int, int, bool>> groups;
  for (std::size_t i = 0; i < kAxes; ++i) {
    const auto axis = static_cast<Axis>(i);
    if (mesh.size(axis) > 1)
      groups.emplace(mesh.size(axis), mesh.stride(axis), connects_apart(axis));
  }
  return static_cast<int>(groups.size());
}

Needs of_arenas(const Program& program, const ArenaBytes& bytes) {
  const auto of_node = [&](Arena own, Arena shared) {
    return program.mesh.ranks_per_node * bytes[index_of(own)] +
           program.mesh.tensor_ranks * bytes[index_of(shared)];
  };
  const int64_t device = bytes[index_of(Arena::Device)];
  const int64_t on_host = program.target.device == Device::Cpu ? device : 0;
  return {device, program.mesh.ranks_per_node * on_host + of_node(Arena::Host, Arena::SharedHost),
          of_node(Arena::Disk, Arena::SharedDisk),
          bytes[index_of(Arena::Host)] + bytes[index_of(Arena::SharedHost)],
          communicator_count(program.mesh)};
}

}  // namespace

int64_t Overhead::runtime_bytes(const Needs& needs) const {
  // A GPU keeps 8 bytes of page table for each pinned page of 4 KiB.
  const int64_t page_tables = needs.host / 512;
  return gpu_bytes ? *gpu_bytes + needs.communicators * communicator_bytes + page_tables
                   : process_bytes;
}

int64_t Overhead::node_bytes(const Needs& needs) const {
  return needs.node + ranks_per_node * process_bytes;
}

int64_t Budget::needed(const Limit& limit, const Needs& needs) const {
  if (limit.of == Limit::Of::DeviceArena) return needs.device;
  if (limit.of == Limit::Of::Device) return needs.device + overhead.runtime_bytes(needs);
  return limit.of == Limit::Of::Node ? overhead.node_bytes(needs) : needs.disk;
}

int64_t Budget::shortage(const Needs& needs) const {
  int64_t missing = 0;
  for (const Limit& limit : limits)
    missing += std::max<int64_t>(0, needed(limit, needs) - limit.bytes);
  return missing;
}

const Limit* Budget::find(std::string_view name) const {
  const auto found = std::ranges::find(limits, name, &Limit::name);
  return found == limits.end() ? nullptr : &*found;
}

void Budget::set(const Limit& limit) {
  const auto found = std::ranges::find(limits, limit.name, &Limit::name);
  (found == limits.end() ? limits.emplace_back() : *found) = limit;
}

Needs needs_of(const Job& job) {
  ArenaBytes bytes;
  for (std::size_t i = 0; i < kArenas; ++i) bytes[i] = job.plan.arena_bytes(static_cast<Arena>(i));
  bytes[index_of(Arena::Device)] = job.plan.device_bytes();
  return of_arenas(job.program, bytes);
}

Needs least_needs(const Job& draft, int64_t capacity) {
  const Program& program = draft.program;
  const int64_t drafted =
      round_up(draft.choices.micro_batch_tokens, draft.model.partition.token_multiple());
  const std::vector<bool> of_groups = buffers_of_expert_groups(draft);
  const auto bytes_of = [&](const Buffer& buffer) {
    if (of_groups[index_of(&buffer - program.buffers.data())])
      return buffer.bytes() / drafted * std::max(capacity, drafted);
    if (buffer.rows.fixed()) return buffer.bytes();
    const int64_t rows = buffer.rows.capacity * std::max(capacity, drafted) / drafted;
    return rows * buffer.width * size_of(buffer.dtype);
  };
  ArenaBytes of_run{};
  ArenaBytes most{};
  for (const Buffer& buffer : program.buffers) {
    if (buffer.scope == Scope::Run) of_run[index_of(buffer.arena)] += buffer.bytes();
    if (buffer.scope == Scope::Run ||
        (buffer.scope == Scope::Step && buffer.purpose == Purpose::Gradients))
      most[index_of(buffer.arena)] += buffer.bytes();
  }

  std::vector<bool> born(program.buffers.size());
  std::array<ArenaBytes, kPhases> of_phase;
  of_phase.fill(of_run);
  for (const Segment& segment : program.segments) {
    const bool generates = segment.phase == Phase::Generate;  // at a capacity of its own
    ArenaBytes& alive = of_phase[index_of(segment.phase)];
    for (const Op& op : segment.ops) {
      for_each_view(op, [&](const View& view) {
        const Buffer& buffer = program.buffer(view.buffer);
        if (buffer.scope == Scope::Run) return;
        const std::size_t arena = index_of(buffer.arena);
        const int64_t bytes = generates ? buffer.bytes() : bytes_of(buffer);
        if (op.is<ops::Release>()) {
          alive[arena] -= bytes;
        } else if (!born[index_of(view.buffer)]) {
          born[index_of(view.buffer)] = true;
          most[arena] = std::max(most[arena], alive[arena] += bytes);
        }
      });
    }
  }
  if (program.target.device == Device::Cuda) most[index_of(Arena::Device)] += kGpuLibraryReserve;
  return of_arenas(program, most);
}

}  // namespace trimtab
