#include "compile/traffic.h"

#include <algorithm>

#include "ops/table.h"

namespace trimtab {
namespace {

void add_segment(const Program& program, std::size_t segment, int64_t runs, int64_t tokens,
                 Traffic& traffic) {
  for (const Op& op : program.segments[segment].ops) {
    if (spec_of(op.kind).runner != Runner::Ranks || op.kind == OpKind::Barrier) continue;
    const Axis axis = axis_of(op);
    const int64_t ranks = program.ranks_along(axis);
    const bool gathers = op.kind == OpKind::AllGather || op.kind == OpKind::GatherTokens;
    const View& whole = op.operands[gathers ? 1 : 0];
    const int64_t rows = whole.rows.fixed() ? runs * whole.rows.capacity : tokens;
    const int64_t passes = op.kind == OpKind::AllReduce ? 2 : 1;
    const bool along_data =
        axis == Axis::Data || (axis == Axis::World && program.mesh.data_ranks() > 1);
    (along_data ? traffic.data : traffic.tensor) +=
        passes * rows * whole.cols * size_of(whole.dtype) * (ranks - 1) / ranks;
  }
}

}  // namespace

Traffic traffic_of(const Job& job) {
  Traffic traffic;
  if (job.settings.model.frozen) return traffic;
  const int64_t tokens = job.settings.step_tokens;
  const int64_t row = job.settings.longest_row;
  const int64_t full = std::min(tokens, job.choices.micro_batch_tokens / row * row);
  const SegmentIds& segments = job.segments;
  add_segment(job.program, segments.micro_batch, ceil_div(tokens, full) - 1, tokens - full,
              traffic);
  add_segment(job.program, segments.last_micro_batch, 1, full, traffic);
  add_segment(job.program, segments.reduce, 1, 0, traffic);
  add_segment(job.program, segments.update, 1, 0, traffic);
  return traffic;
}

}  // namespace trimtab
