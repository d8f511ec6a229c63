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
  const auto [ranks, ranks_per_node, tensor_ranks, expert_ranks, context_ranks] = mesh;
  if (ranks < 1 || ranks_per_node < 1 || ranks % ranks_per_node != 0)
    throw InputError(cat(ranks, " ranks cannot be placed on nodes of ", ranks_per_node, " each"));
  if (tensor_ranks < 1 || ranks_per_node % tensor_ranks != 0) {
    throw InputError(
        cat("a node of ", ranks_per_node, " ranks cannot hold tensor groups of ", tensor_ranks));
  }
  if (expert_ranks < 1 || ranks / tensor_ranks % expert_ranks != 0) {
    throw InputError(cat(ranks / tensor_ranks, " data-parallel ranks cannot form expert groups of ",
                         expert_ranks));
  }
  if (context_ranks < 1 || ranks / tensor_ranks % context_ranks != 0) {
    throw InputError(cat("context_parallel_size is ", context_ranks,
                         ", but it has to divide the number of ranks",
                         tensor_ranks > 1 ? " over tensor_parallel_size" : "", ", which is ",
                         ranks / tensor_ranks, "; change that, or nproc_per_node"));
  }
}

}  // namespace

Arena activations_of(const Distribution& distribution) {
  if (!distribution.offload_activations) return Arena::Device;
  return distribution.activations_on_disk ? Arena::Disk : Arena::Host;
}

Layout layout_of(const Distribution& distribution, bool of_experts) {
  check(distribution.mesh);
  const DeviceMesh mesh{distribution.mesh};
  const Axis axis = mesh.data_axis(of_experts);
  const int ranks = mesh.size(axis);
  // A node's shared copy is of what all its data-parallel ranks hold.
  const int ranks_per_node = axis == Axis::Data ? mesh.size_in_node(axis) : 1;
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
