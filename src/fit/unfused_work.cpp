#include "fit/unfused_work.h"

#include <cmath>

#include "ops/workspace.h"

namespace trimtab {

UnfusedWork unfused_work(const Op& op, const Contents& contents, int tensor_ranks) {
  auto [calls, view] = op.spec->aten_passes(op);
  if (calls == 0) return {};
  view.dtype = DType::F32;
  const double bytes = bytes_of(view, contents, tensor_ranks);
  const auto block = static_cast<double>(tile::kGpuElements * size_of(DType::F32));
  return {calls * std::ceil(bytes / block), calls * 2 * bytes};
}

}  // namespace trimtab
