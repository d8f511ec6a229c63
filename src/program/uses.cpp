#include "program/uses.h"

#include <algorithm>
#include <iterator>

namespace trimtab {
namespace {

void insert(std::map<int64_t, int64_t>& intervals, int64_t begin, int64_t end) {
  auto next = intervals.upper_bound(end);
  while (next != intervals.begin() && std::prev(next)->second >= begin) {
    begin = std::min(begin, std::prev(next)->first);
    end = std::max(end, std::prev(next)->second);
    next = intervals.erase(std::prev(next));
  }
  intervals.emplace(begin, end);
}

bool contains(const std::map<int64_t, int64_t>& intervals, int64_t begin, int64_t end) {
  const auto next = intervals.upper_bound(begin);
  return next != intervals.begin() && std::prev(next)->second >= end;
}

}  // namespace

std::vector<Use> uses_of(const Op& op) {
  std::vector<Use> uses;
  for (std::size_t i = 0; i < op.operands.size(); ++i) {
    if (op.operands[i]) uses.push_back({op.operands[i], op.spec->operands[i].access});
  }
  for (const View& view : op.scratch) {
    if (view) uses.push_back({view, Access::Write});
  }
  return uses;
}

void Written::add(const View& view, bool shared) {
  if (view.parts > 1 && !shared) {
    insert(in_own_part_[{view.parts, view.part_stride}], view.offset, view.offset + view.span());
    return;
  }
  for (int part = 0; part < view.parts; ++part) {
    const int64_t begin = view.offset + part * view.part_stride;
    insert(on_all_ranks_, begin, begin + view.span());
  }
}

bool Written::covers(const View& view) const {
  if (contains(on_all_ranks_, view.offset, view.reach())) return true;
  const auto own = in_own_part_.find({view.parts, view.part_stride});
  return own != in_own_part_.end() && contains(own->second, view.offset, view.offset + view.span());
}

}  // namespace trimtab
