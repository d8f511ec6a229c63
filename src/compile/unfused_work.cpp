#include "compile/unfused_work.h"

#include <cmath>

#include "ops/workspace.h"

namespace trimtab {
namespace {

struct Passes {
  int calls = 0;            ///< Counted in src/kernels/aten.
  std::size_t operand = 0;  ///< The one that they pass over.
};

Passes passes_of(OpKind kind) {
  switch (kind) {
    case OpKind::ColumnSum:
    case OpKind::Sum:
      return {3};
    case OpKind::GatherRows:
    case OpKind::ScatterAddRows:
      return {4, 2};
    case OpKind::Residual:
      return {4};
    case OpKind::Rope:
      return {5};
    case OpKind::Dequantize:
      return {5, 1};
    case OpKind::SwiGlu:
      return {7, 1};
    case OpKind::RmsNorm:
    case OpKind::HeadNorm:
    case OpKind::HeadLoss:
    case OpKind::HeadStatistics:
    case OpKind::HeadBackward:
      return {7};
    case OpKind::Gelu:
      return {9};
    case OpKind::ResidualNorm:
    case OpKind::LayerNorm:
    case OpKind::AdamW:
      return {11};
    case OpKind::SwiGluBackward:
      return {12, 1};
    case OpKind::RmsNormBackward:
    case OpKind::HeadNormBackward:
      return {13};
    case OpKind::LayerNormBackward:
    case OpKind::GeluBackward:
      return {18};
    case OpKind::Dropout:
      return {24};
    default:
      return {};
  }
}

}  // namespace

UnfusedWork unfused_work(const Op& op, const Contents& contents, int tensor_ranks) {
  const auto [calls, operand] = passes_of(op.kind);
  if (calls == 0) return {};
  View view = op.operands[operand];
  if (op.kind == OpKind::HeadLoss || op.kind == OpKind::HeadStatistics ||
      op.kind == OpKind::HeadBackward)
    view.cols = op.operands[1].rows.capacity;  // the logits
  view.dtype = DType::F32;
  const double bytes = bytes_of(view, contents, tensor_ranks);
  const auto block = static_cast<double>(tile::kGpuElements * size_of(DType::F32));
  return {calls * std::ceil(bytes / block), calls * 2 * bytes};
}

}  // namespace trimtab
