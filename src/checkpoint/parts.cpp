#include "checkpoint/parts.h"

#include <algorithm>

#include "trimtab/error.h"

namespace trimtab {

std::vector<Run> runs_of(const Op& op, const Model& model, int rank) {
  const auto& attrs = std::get<TransferAttrs>(op.attrs);
  if (op.kind == OpKind::Store && rank >= attrs.parts) return {};
  const int64_t size = op.operands[0].cols;
  const int64_t begin = rank % attrs.parts * size;
  std::vector<Run> runs;
  int64_t start = 0;  // of the parameter in its group
  for (const ParameterId id : attrs.parameters) {
    const Parameter& parameter = model.parameter(id);
    const int64_t from = std::max(begin, start);
    const int64_t to = std::min(begin + size, start + parameter.size());
    if (from < to)
      runs.push_back({&parameter, parameter.first_row * parameter.cols() + from - start,
                      from - begin, to - from});
    start += parameter.size();
  }
  if (start > attrs.parts * size)
    throw InvalidProgram("a group's parts do not hold its parameters");
  return runs;
}

}  // namespace trimtab
