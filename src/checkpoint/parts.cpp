#include "checkpoint/parts.h"

#include <algorithm>

#include "ops/kinds/host.h"
#include "trimtab/error.h"

namespace trimtab {
namespace {

/// What the operand's `size` elements hold of the rank's box of a parameter.
Slab slab_of(const Parameter& parameter, int box, int64_t box_offset, int64_t size) {
  if (parameter.packed) {
    const int64_t first = std::clamp<int64_t>(-box_offset, 0, parameter.size());
    const Range words{first, std::clamp<int64_t>(size - box_offset, 0, parameter.size()) - first};
    return {&parameter, words, words, box_offset};
  }
  const Cut rows = parameter.rows.of(box);
  const Cut cols = parameter.cols.of(box);
  const int64_t room = parameter.cols.size;
  const auto held_before = [&](int64_t offset) {
    const int64_t i = std::clamp<int64_t>(offset - box_offset, 0, rows.count * room);
    return i / room * cols.count + std::min(i % room, cols.count);
  };
  const Range in_box{held_before(0), held_before(size) - held_before(0), {0, cols.count}};
  Range range{rows.first * cols.count + in_box.first, in_box.count};
  if (!parameter.is_matrix()) {
    range.first += cols.first;
  } else if (cols.count != parameter.shape.back()) {
    range.strip = {cols.first, cols.count};
  }
  return {&parameter, range, in_box, box_offset};
}

}  // namespace

int box_of(const Parameter& parameter, const DeviceMesh& mesh, int rank) {
  return parameter.of_experts ? rank % mesh.expert_parts()
                              : mesh.index(Axis::Tensor, rank) / parameter.copies;
}

std::vector<Slab> slabs_of(const Op& op, const Model& model, const DeviceMesh& mesh, int rank) {
  const auto& attrs = op.attrs_as<TransferAttrs>();
  const Parameter& any = model.parameter(attrs.parameters.front());
  const int data_index = mesh.index(mesh.data_axis(any.of_experts), rank);
  const bool first_holder =
      data_index < attrs.parts && mesh.index(Axis::Tensor, rank) % any.copies == 0;
  if (op.is<ops::Store>() && !first_holder) return {};

  const int64_t size = op.operands.front().cols;
  const int64_t begin = data_index % attrs.parts * attrs.part_size + attrs.first;
  std::vector<Slab> slabs;
  int64_t start = 0;  // of the parameter in its group
  for (const ParameterId id : attrs.parameters) {
    const Slab slab = slab_of(model.parameter(id), box_of(any, mesh, rank), start - begin, size);
    if (slab.range.count > 0) slabs.push_back(slab);
    start += model.parameter(id).size();
  }
  if (start > attrs.parts * attrs.part_size)
    throw InvalidProgram("a group's parts do not hold its parameters");
  return slabs;
}

}  // namespace trimtab
