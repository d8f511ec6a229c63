#include "compile/traffic.h"

#include <algorithm>
#include <cmath>

#include "ops/cost.h"
#include "ops/kinds/collectives.h"
#include "ops/op.h"

namespace trimtab {
namespace {

void add_segment(const Program& program, std::size_t segment, int64_t runs, int64_t tokens,
                 Traffic& traffic) {
  for (const Op& op : program.segments[segment].ops) {
    if (op.spec->runner != Runner::Ranks) continue;
    const Axis axis = axis_of(op);
    const bool along_data =
        axis == Axis::World ? program.mesh.size(Axis::Data) > 1 : crosses_rows(axis);
    (along_data ? traffic.data : traffic.tensor) +=
        runs * std::llround(sent_bytes(program, op, tokens));
  }
}

}  // namespace

double sent_bytes(const Program& program, const Op& op, int64_t tokens) {
  if (op.is<ops::Barrier>()) return 0;
  const double ranks = program.mesh.size(axis_of(op));
  double whole = 0;  // the larger of its operands
  for (const View& view : op.operands)
    whole = std::max(whole, bytes_of(view,
                                     {.tokens = tokens,
                                      .supervised = tokens,
                                      .sequence_tokens = tokens * program.mesh.context_ranks},
                                     1));
  return (op.is<ops::AllReduce>() ? 2 : 1) * whole * (ranks - 1) / ranks;
}

Traffic traffic_of(const Job& job) {
  Traffic traffic;
  if (job.settings.model.frozen) return traffic;
  const int64_t tokens = job.settings.step_tokens;
  const int64_t row = job.settings.longest_row;
  const SegmentIds& segments = job.segments;
  if (job.has_long_rows()) {
    const TileShape& shape = segments.tiles.shape;
    const int64_t rows = ceil_div(tokens, row) * shape.ranks;
    for (const std::size_t segment : segments.tiles.of_each_tile())
      add_segment(job.program, segment, rows * segments.tiles.tiles(), shape.tile, traffic);
    add_segment(job.program, segments.last_micro_batch, 1, 0, traffic);
  } else {
    const int64_t full = std::min(tokens, job.choices.micro_batch_tokens / row * row);
    const int64_t earlier = ceil_div(tokens, full) - 1;
    add_segment(job.program, segments.micro_batch, earlier, full, traffic);
    add_segment(job.program, segments.last_micro_batch, 1, tokens - earlier * full, traffic);
  }
  add_segment(job.program, segments.reduce, 1, 0, traffic);
  add_segment(job.program, segments.update, 1, 0, traffic);
  return traffic;
}

}  // namespace trimtab
