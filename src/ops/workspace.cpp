#include "ops/workspace.h"

#include <algorithm>

#include "ops/cost.h"
#include "ops/cpu_tiles.h"

namespace trimtab {
namespace {

constexpr int64_t kMiB = int64_t{1024} * 1024;

ops::Blocks<int64_t> blocks(int count, int64_t floats, const Target& target) {
  ops::Blocks<int64_t> all;
  if (ops::is_aten(target)) std::fill_n(fields_of(all).begin(), count, floats);
  return all;
}

}  // namespace

Workspace workspace_of(const Op& op, const Target& target) {
  Workspace workspace{.library_bytes = op.spec->library_bytes(op, target)};
  const std::vector<int64_t> floats = op.spec->scratch_floats(op, target);
  for (std::size_t i = 0; i < floats.size(); ++i)
    workspace.scratch.push_back({op.spec->scratch[i].name, floats[i]});
  if (op.spec->runner != Runner::Kernel) return workspace;
  if (!ops::is_aten(target)) {
    const bool in_bf16 = std::ranges::count(op.operands, DType::BF16, &View::dtype) > 1;
    if (in_bf16 && op.spec->flops(op, {{1, 1, 1, 1}}) > 0)
      workspace.library_bytes += target.threads * cpu_tile::kGeneratedBytes;
    return workspace;
  }
  // ATen makes tensors of its own for scalars, and for one number per row of a block.
  workspace.library_bytes += target.device == Device::Cuda
                                 ? kMiB + kGpuLibraryReserve
                                 : 32 * 1024 + 4 * tile::kAtenRows * target.threads;
  return workspace;
}

namespace ops {

int64_t tensor_bytes(int64_t bytes, Device device) {
  return device == Device::Cpu ? bytes : round_up(bytes, bytes <= kMiB ? 512 : 2 * kMiB);
}

int64_t block_rows(const View& like, Device device) {
  const int64_t most = device == Device::Cpu ? tile::kAtenRows
                                             : std::clamp<int64_t>(tile::kGpuElements / like.cols,
                                                                   tile::kPartialSums, 8192);
  return std::min(like.rows.capacity, most);
}

int64_t block_elements(Device device) {
  return device == Device::Cpu ? tile::kAtenElements : tile::kGpuElements;
}

Blocks<int64_t> row_blocks(int count, const View& like, const Target& target) {
  return blocks(count, block_rows(like, target.device) * like.cols, target);
}

Blocks<int64_t> flat_blocks(int count, const View& like, const Target& target) {
  return blocks(count, std::min(like.rows.capacity * like.cols, block_elements(target.device)),
                target);
}

}  // namespace ops
}  // namespace trimtab
