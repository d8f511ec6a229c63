#include "program/printer.h"

#include "core/text.h"
#include "ops/op.h"
#include "ops/rules.h"

namespace trimtab {
namespace {

std::string_view name_of(Axis axis) {
  constexpr std::string_view kNames[] = {"data",   "tensor",      "key_value", "world",
                                         "expert", "expert_data", "context"};
  static_assert(std::size(kNames) == kAxes);
  return kNames[index_of(axis)];
}

std::string_view name_of(Start start) {
  constexpr std::string_view kNames[] = {"",
                                         "first",
                                         "round",
                                         "window",
                                         "shared_sequence",
                                         "shared_round",
                                         "round_in_window",
                                         "own_tile",
                                         "after_halo",
                                         "next_halo",
                                         "history",
                                         "next_history",
                                         "state",
                                         "next_state",
                                         "sequence",
                                         "tile",
                                         "next_input",
                                         "next_gradient",
                                         "last_output"};
  static_assert(std::size(kNames) == kStarts);
  return kNames[index_of(start)];
}

std::string view_text(const Program& program, const View& view) {
  return cat(
      program.buffer(view.buffer).name, view.offset == 0 ? "" : cat("+", view.offset),
      view.parts == 1 ? "" : cat("+(", name_of(view.axis), "%", view.parts, ")*", view.part_stride),
      view.start == Start::None ? "" : cat("[", name_of(view.start), "]"), ":",
      shape_text(view.dtype, view.rows, view.cols));
}

}  // namespace

std::string to_text(const Program& program, const Op& op) {
  const OpSpec& spec = *op.spec;
  std::string text(spec.name);
  if (op.stream != Stream::Compute) text += op.stream == Stream::Copy ? "@copy" : "@communication";
  if (op.ticket != 0) text += cat(" #", op.ticket);
  if (spec.runner == Runner::Ranks) text += cat(" along=", name_of(axis_of(op)));
  if (op.cut != 0) text += cat(" cut=", op.cut);
  if (op.copies != 1) text += cat(" copies=", op.copies);
  for (std::size_t i = 0; i < op.operands.size(); ++i) {
    if (op.operands[i])
      text += cat(" ", spec.operands[i].name, "=", view_text(program, op.operands[i]));
  }
  for (const View& view : op.scratch) {
    if (view) text += cat(" scratch=", view_text(program, view));
  }
  return text;
}

std::string to_text(const Program& program) {
  std::string text;
  for (const Segment& segment : program.segments) {
    text += cat(trimtab::name_of(segment.phase), ".", segment.name, ":\n");
    for (const Op& op : segment.ops) text += cat("  ", to_text(program, op), "\n");
  }
  return text;
}

}  // namespace trimtab
