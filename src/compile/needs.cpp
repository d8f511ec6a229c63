#include "compile/needs.h"

#include <algorithm>
#include <array>

#include "ops/kinds/control.h"
#include "ops/workspace.h"

namespace trimtab {
namespace {

using ArenaBytes = std::array<int64_t, kArenas>;

/// Axes with the same ranks share one.
int communicators_of(const Program& program) {
  const Mesh& mesh = program.mesh;
  const bool both_axes = mesh.tensor_ranks > 1 && mesh.data_ranks() > 1;
  const bool copies = program.mesh.kv_copies > 1 && program.mesh.kv_copies < mesh.tensor_ranks;
  return (mesh.ranks > 1 ? 1 : 0) + (both_axes ? 2 : 0) + (copies ? 1 : 0);
}

Needs of_arenas(const Program& program, const ArenaBytes& bytes) {
  const auto of_node = [&](Arena own, Arena shared) {
    return program.mesh.ranks_per_node * bytes[index_of(own)] +
           program.mesh.tensor_ranks * bytes[index_of(shared)];
  };
  const int64_t device = bytes[index_of(Arena::Device)];
  const int64_t on_host = program.target.device == Device::Cpu ? device : 0;
  return {device, program.mesh.ranks_per_node * on_host + of_node(Arena::Host, Arena::SharedHost),
          of_node(Arena::Disk, Arena::SharedDisk), communicators_of(program)};
}

}  // namespace

int64_t Budget::shortage(const Needs& needs) const {
  const auto excess = [](int64_t needed, std::optional<int64_t> limit) {
    return std::max<int64_t>(0, needed - limit.value_or(needed));
  };
  return excess(needs.device + needs.communicators * communicator_bytes, device_bytes) +
         excess(needs.node, node_bytes) + excess(needs.disk, disk_bytes);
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
  const auto bytes_of = [&](const Buffer& buffer) {
    if (buffer.rows.fixed()) return buffer.bytes();
    const int64_t rows = buffer.rows.capacity * std::max(capacity, drafted) / drafted;
    return rows * buffer.width * size_of(buffer.dtype);
  };
  ArenaBytes of_run{};
  ArenaBytes of_step{};
  for (const Buffer& buffer : program.buffers) {
    if (buffer.scope == Scope::Run) of_run[index_of(buffer.arena)] += bytes_of(buffer);
    if (buffer.scope == Scope::Run ||
        (buffer.scope == Scope::Step && buffer.purpose == Purpose::Gradients))
      of_step[index_of(buffer.arena)] += bytes_of(buffer);
  }

  ArenaBytes most = of_step;
  std::vector<bool> born(program.buffers.size());
  for (const Segment& segment : program.segments) {
    ArenaBytes alive = segment.phase == Phase::Train ? of_step : of_run;
    for (const Op& op : segment.ops) {
      for_each_view(op, [&](const View& view) {
        const Buffer& buffer = program.buffer(view.buffer);
        if (buffer.scope != Scope::Segment) return;
        const std::size_t arena = index_of(buffer.arena);
        if (op.is<ops::Release>()) {
          alive[arena] -= bytes_of(buffer);
        } else if (!born[index_of(view.buffer)]) {
          born[index_of(view.buffer)] = true;
          most[arena] = std::max(most[arena], alive[arena] += bytes_of(buffer));
        }
      });
    }
  }
  if (program.target.device == Device::Cuda) most[index_of(Arena::Device)] += kGpuLibraryReserve;
  return of_arenas(program, most);
}

}  // namespace trimtab
