#include "program/rank_rules.h"

#include <algorithm>

#include "core/text.h"
#include "ops/kinds/collectives.h"
#include "trimtab/error.h"

namespace trimtab {

void RankRules::reject(BufferId id, std::string_view problem) const {
  throw InvalidProgram(cat(program_.buffer(id).name, " ", problem));
}

void RankRules::check(const Op& op, const std::vector<Use>& uses, bool in_flight) {
  if (op.spec->runner == Runner::Ranks) check_collective(op, uses, in_flight);
  for (const Use& use : uses) {
    if (is_shared(program_.buffer(use.view.buffer).arena)) {
      check_shared(use);
    } else {
      check_private(use);
    }
  }
}

void RankRules::check_collective(const Op& op, const std::vector<Use>& uses, bool in_flight) {
  const int ranks = program_.mesh.size(axis_of(op));
  if (ranks == 1) throw InvalidProgram("there is no other rank");
  if (op.is<ops::Barrier>()) {
    if (op.stream != Stream::Compute || in_flight)
      throw InvalidProgram("it must run on the compute stream, with nothing in flight");
    after_barrier_ = true;
    written_.clear();
    read_across_.clear();
  } else if (const Stream stream = stream_along(axis_of(op)); op.stream != stream) {
    throw InvalidProgram(cat("it must run on the ",
                             stream == Stream::Compute ? "compute" : "communication", " stream"));
  }
  for (const Use& use : uses) {
    const View& view = use.view;
    const bool cut = view.parts != 1 && (view.axis == axis_of(op) || axis_of(op) == Axis::World);
    const bool of_tokens =
        view.rows.symbol == Symbol::TokenShare ||
        (op.is<ops::GatherTiles, ops::ScatterTiles>() && view.rows.symbol == Symbol::Tokens);
    if ((cut && (view.parts != ranks || op.is<ops::AllReduce>())) ||
        (of_tokens && !std::ranges::all_of(op.operands, [&](const View& other) {
           return other == view || other.rows.capacity == view.rows.capacity * ranks;
         })))
      reject(view.buffer, "is not cut into a part for each rank");
  }
}

void RankRules::check_shared(const Use& use) {
  const View& view = use.view;
  if (program_.buffer(view.buffer).scope != Scope::Run)
    reject(view.buffer, "is shared, but does not last for the run");
  const bool own = view.parts == program_.mesh.size_in_node(Axis::Data) &&
                   view.axis == Axis::Data &&
                   view.parts * view.part_stride == program_.buffer(view.buffer).width &&
                   view.offset + view.span() <= view.part_stride;
  if (writes(use.access)) {
    if (!own) reject(view.buffer, "is shared, but is written outside the rank's own part");
    if (!after_barrier_ || read_across_.contains(view.buffer))
      reject(view.buffer, "is written while other ranks may still read it");
    written_.insert(view.buffer);
  } else if (!own) {
    if (written_.contains(view.buffer))
      reject(view.buffer, "is read while other ranks may still write it");
    read_across_.insert(view.buffer);
  }
}

void RankRules::check_private(const Use& use) {
  const View& view = use.view;
  const auto partial = only_own_part_.find(view.buffer);
  if (reads(use.access) && partial != only_own_part_.end() && partial->second != view.parts)
    reject(view.buffer, "is read where only the rank's own part is current");
  if (writes(use.access) && view.parts > 1 &&
      (view.axis == Axis::Data || view.axis == Axis::ExpertData))
    only_own_part_[view.buffer] = view.parts;
  if (use.access == Access::Write && view.span() == program_.buffer(view.buffer).width)
    only_own_part_.erase(view.buffer);
}

void RankRules::end_segment() {
  for (const auto& [id, parts] : only_own_part_) {
    if (program_.buffer(id).scope == Scope::Run)
      reject(id, "is updated in parts, but not gathered");
  }
  if (!written_.empty()) reject(*written_.begin(), "is written after the segment's last barrier");
  after_barrier_ = false;
  read_across_.clear();
}

}  // namespace trimtab
