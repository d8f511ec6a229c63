#include "program/builder.h"

#include <algorithm>
#include <map>
#include <ranges>
#include <utility>

#include "core/text.h"
#include "ops/kinds/collectives.h"
#include "ops/kinds/control.h"
#include "ops/kinds/norm.h"
#include "ops/kinds/residual.h"
#include "ops/kinds/scale.h"
#include "ops/op.h"
#include "ops/workspace.h"
#include "program/uses.h"

namespace trimtab {
namespace {

void drop_unused_ops(const Program& program, std::vector<Draft>& drafts) {
  std::vector<bool> read_later(program.buffers.size());
  const auto needed = [&](const View& view) {
    return program.buffer(view.buffer).scope != Scope::Segment || read_later[index_of(view.buffer)];
  };
  std::vector<Draft> kept;
  std::ranges::reverse(drafts);
  for (Draft& draft : drafts) {
    Op& op = draft.op;
    const OpSpec& spec = *op.spec;
    bool has_output = false;
    bool has_needed_output = false;
    for (std::size_t i = 0; i < op.operands.size(); ++i) {
      View& view = op.operands[i];
      if (!view || !writes(spec.operands[i].access)) continue;
      has_output = true;
      if (needed(view)) {
        has_needed_output = true;
      } else if (spec.operands[i].optional) {
        view = {};
      }
    }
    // An op with no output is there for its effect.
    if (has_output && !has_needed_output) continue;
    for (std::size_t i = 0; i < op.operands.size(); ++i) {
      const View& view = op.operands[i];
      if (view && reads(spec.operands[i].access)) read_later[index_of(view.buffer)] = true;
    }
    kept.push_back(std::move(draft));
  }
  std::ranges::reverse(kept);
  drafts = std::move(kept);
}

/// Only prefetches and the making of the norm's weight may lie between the two, and those touch
/// none of the residual's operands.
void fuse_residuals(std::vector<Draft>& drafts) {
  for (auto draft = drafts.begin(); draft != drafts.end(); ++draft) {
    if (!draft->op.is<ops::Residual>()) continue;
    const auto next = std::find_if_not(draft + 1, drafts.end(), [](const Draft& other) {
      return other.early || (other.op.is<ops::Scale>() && other.op.operands.front().rows.fixed());
    });
    if (next == drafts.end() || !next->op.is<ops::RmsNorm>()) continue;
    const auto sum = draft->op.as<ops::Residual>();
    const auto norm = next->op.as<ops::RmsNorm>();
    if (norm.x != sum.x) continue;
    next->op = make_op<ops::ResidualNorm>({.x = sum.x,
                                           .bias = sum.bias,
                                           .addend = sum.addend,
                                           .weight = norm.weight,
                                           .y = norm.y,
                                           .rstd = norm.rstd},
                                          norm.attrs,
                                          {.stream = next->op.stream, .copies = next->op.copies});
    draft->op.spec = nullptr;
  }
  std::erase_if(drafts, [](const Draft& draft) { return draft.op.spec == nullptr; });
}

void add_scratch(Builder& builder, Op& op) {
  const Program& program = builder.program();
  for (const ScratchPart& part : workspace_of(op, program.target_of(op)).scratch) {
    op.scratch.push_back(part.floats == 0 ? View{}
                                          : builder.add_buffer({
                                                .name = cat(op.spec->name, ".", part.name),
                                                .width = part.floats,
                                                .purpose = part.name == "logits" ? Purpose::Logits
                                                                                 : Purpose::Scratch,
                                                .arena = program.medium(op.operands.front()),
                                            }));
  }
}

void add_releases(const Program& program, Segment& segment) {
  std::map<int, std::size_t> awaited_at;
  for (std::size_t i = 0; i < segment.ops.size(); ++i) {
    if (segment.ops[i].is<ops::Await>()) awaited_at[segment.ops[i].ticket] = i;
  }
  std::map<BufferId, std::size_t> last_use;
  for (std::size_t i = 0; i < segment.ops.size(); ++i) {
    const Op& op = segment.ops[i];
    const std::size_t done = op.stream == Stream::Compute ? i : std::max(i, awaited_at[op.ticket]);
    for_each_view(op, [&](const View& view) {
      if (program.buffer(view.buffer).scope != Scope::Segment) return;
      last_use[view.buffer] = std::max(last_use[view.buffer], done);
    });
  }
  std::vector<std::vector<BufferId>> released(segment.ops.size());
  for (const auto& [buffer, position] : last_use) released[position].push_back(buffer);

  std::vector<Op> ops;
  for (std::size_t i = 0; i < segment.ops.size(); ++i) {
    ops.push_back(std::move(segment.ops[i]));
    for (const BufferId id : released[i])
      ops.push_back(make_op<ops::Release>({.buffer = whole(program, id)}));
  }
  segment.ops = std::move(ops);
}

}  // namespace

Builder::Builder(const Target& target, const DeviceMesh& mesh, bool simulates_gpu)
    : program_{target, mesh, simulates_gpu} {}

View Builder::add_buffer(Buffer buffer) {
  program_.buffers.push_back(std::move(buffer));
  return whole(program_, static_cast<BufferId>(program_.buffers.size() - 1));
}

View Builder::activation(std::string name, DType dtype, Extent rows, int64_t cols) {
  return add_buffer({.name = std::move(name), .dtype = dtype, .rows = rows, .width = cols});
}

View Builder::activation_like(std::string name, const View& like) {
  return activation(std::move(name), like.dtype, like.rows, like.cols);
}

std::size_t Builder::begin_segment(Phase phase, std::string name) {
  program_.segments.push_back({phase, std::move(name), {}});
  drafts_.emplace_back();
  return program_.segments.size() - 1;
}

void Builder::emit(Op op) {
  check_signature(op);
  drafts_.back().push_back({std::move(op), stretch_});
}

void Builder::communicate(Op op) {
  op.stream = stream_along(axis_of(op));
  if (program_.mesh.size(axis_of(op)) > 1) emit(std::move(op));
}

void Builder::all_reduce(const View& sum, Axis axis) {
  communicate(make_op<ops::AllReduce>({.sum = sum}, {axis}));
}

void Builder::prefetch(Op op) {
  emit(std::move(op));
  drafts_.back().back().early = true;
}

void Builder::emit_before_reader(BufferId buffer, Op op) {
  emit(std::move(op));
  std::vector<Draft>& drafts = drafts_.back();
  const auto backwards = std::views::reverse(drafts);
  const auto reader = std::ranges::find_if(backwards, [&](const Draft& draft) {
    return std::ranges::any_of(uses_of(draft.op), [&](const Use& use) {
      return use.view.buffer == buffer && reads(use.access);
    });
  });
  if (reader != backwards.end()) std::rotate(reader.base() - 1, drafts.end() - 1, drafts.end());
}

void Builder::emit_at_start(Op op) {
  check_signature(op);
  const std::vector<Segment>& all = program_.segments;
  const auto first = std::ranges::find(all, all.back().phase, &Segment::phase);
  drafts_[index_of(first - all.begin())].push_back({std::move(op), stretch_});
}

Program Builder::finish() && {
  for (std::size_t i = 0; i < drafts_.size(); ++i) {
    drop_unused_ops(program_, drafts_[i]);
    fuse_residuals(drafts_[i]);
    for (Draft& draft : drafts_[i]) add_scratch(*this, draft.op);
    program_.segments[i].ops = overlap(program_, std::move(drafts_[i]));
    add_releases(program_, program_.segments[i]);
  }
  return std::move(program_);
}

}  // namespace trimtab
