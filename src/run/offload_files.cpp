#include "run/offload_files.h"

namespace trimtab {

OffloadFiles::OffloadFiles(const Job& job, const Team& team, const std::string& disk_folder) {
  const int tensor_ranks = job.program.mesh.size(Axis::Tensor);
  const auto create = [&](Arena arena) -> std::string {
    // The node's first tensor group makes the shared ones.
    if (job.plan.arena_bytes(arena) == 0 || (is_shared(arena) && team.local_rank >= tensor_ranks))
      return "";
    return open_
        .emplace_back(arena == Arena::SharedHost ? File::in_memory() : File::unnamed(disk_folder))
        .path();
  };
  const Json own = Json::array({create(Arena::SharedHost), create(Arena::SharedDisk)});
  const Json shared = team.on_node(own)[static_cast<std::size_t>(team.local_rank % tensor_ranks)];
  paths_ = {shared[0], create(Arena::Disk), shared[1]};
}

}  // namespace trimtab
