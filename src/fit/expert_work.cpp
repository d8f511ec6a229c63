#include "fit/expert_work.h"

#include "ops/kinds/experts.h"

namespace trimtab {

std::vector<bool> buffers_of_expert_groups(const Job& job) {
  const Program& program = job.program;
  const Partition& partition = job.model.partition;
  std::vector<bool> found(program.buffers.size());
  if (partition.expert_ranks == 1) return found;
  const Extent of_group{partition.expert_ranks *
                        round_up(job.choices.micro_batch_tokens, partition.token_multiple())};
  for (const Segment& segment : program.segments) {
    for (const Op& op : segment.ops) {
      for (const View& view : op.operands) {
        if (view.rows == of_group && program.buffer(view.buffer).purpose == Purpose::Activations)
          found[index_of(view.buffer)] = true;
      }
    }
  }
  return found;
}

double usual_bytes(const Job& job, const Op& op, const Contents& contents, double all) {
  if (op.is<ops::ExpertActivation, ops::ExpertActivationBackward, ops::Combine>())
    return all / job.program.mesh.expert_parts();
  if (!op.is<ops::GroupedMatmul, ops::GroupedGradient>()) return all;
  const auto& attrs = op.attrs_as<GroupedAttrs>();
  const double matrices = op.is<ops::GroupedMatmul>()
                              ? bytes_of(op.as<ops::GroupedMatmul>().b, contents, 1)
                              : 2 * bytes_of(op.as<ops::GroupedGradient>().total, contents, 1);
  return matrices + (all - matrices) * attrs.usual_slots / static_cast<double>(attrs.slots);
}

}  // namespace trimtab
