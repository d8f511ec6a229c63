#include "parallel/layout.h"

#include "core/text.h"
#include "trimtab/error.h"

namespace trimtab {
namespace {

Arena arena_of(Offload offload, bool shared) {
  if (offload == Offload::None) return Arena::Device;
  if (offload == Offload::Host) return shared ? Arena::SharedHost : Arena::Host;
  return shared ? Arena::SharedDisk : Arena::Disk;
}

void check(const Mesh& mesh) {
  const auto [ranks, ranks_per_node, tensor_ranks] = mesh;
  if (ranks < 1 || ranks_per_node < 1 || ranks % ranks_per_node != 0)
    throw InputError(cat(ranks, " ranks cannot be placed on nodes of ", ranks_per_node, " each"));
  if (tensor_ranks < 1 || ranks_per_node % tensor_ranks != 0) {
    throw InputError(
        cat("a node of ", ranks_per_node, " ranks cannot hold tensor groups of ", tensor_ranks));
  }
}

}  // namespace

Layout layout_of(const Distribution& distribution) {
  check(distribution.mesh);
  const DeviceMesh mesh{distribution.mesh};
  const int ranks = mesh.size(Axis::Data);
  const int ranks_per_node = mesh.size_in_node(Axis::Data);
  const int stage = distribution.zero_stage;
  if (stage < 0 || stage > 3) throw InputError(cat("there is no ZeRO stage ", stage));

  Layout layout;
  layout.weights = {arena_of(distribution.parameters, stage < 3 && ranks_per_node > 1),
                    stage == 3 ? ranks : 1};
  // Each part of a shared copy has one writer, which needs the optimizer state of that part alone.
  const int writers = is_shared(layout.weights.arena) ? ranks_per_node : 1;
  layout.optimizer = {arena_of(distribution.optimizer, false), stage >= 1 ? ranks : writers};
  if (stage >= 2) layout.gradients = layout.optimizer;
  return layout;
}

}  // namespace trimtab
