#include "memory/race_checker.h"

#include <deque>

#include "core/text.h"
#include "ops/kinds/control.h"
#include "program/uses.h"
#include "trimtab/error.h"

namespace trimtab {
namespace {

struct Unordered {
  const Op* op;
  std::vector<Use> uses;
};

class RaceChecker {
 public:
  RaceChecker(const Program& program, const MemoryPlan& plan) : program_(program), plan_(plan) {}

  void check(const Segment& segment) {
    for (const Op& op : segment.ops) {
      if (op.is<ops::Await>()) {
        order(op.ticket);
        continue;
      }
      std::vector<Use> uses = uses_of(op);
      for (const std::deque<Unordered>& stream : unordered_) {
        for (const Unordered& earlier : stream) {
          if (earlier.op->stream != op.stream) check_pair(segment, earlier, op, uses);
        }
      }
      if (op.stream != Stream::Compute)
        unordered_[index_of(op.stream)].push_back({&op, std::move(uses)});
    }
    for (const std::deque<Unordered>& stream : unordered_) {
      if (!stream.empty())
        reject(segment, cat("ticket ", stream.back().op->ticket, " races with the next segment"));
    }
  }

 private:
  [[noreturn]] static void reject(const Segment& segment, const std::string& problem) {
    throw InvalidProgram(cat(name_of(segment.phase), ".", segment.name, ": ", problem));
  }

  void order(int ticket) {
    for (std::deque<Unordered>& stream : unordered_) {
      const auto awaited = std::ranges::find(
          stream, ticket, [](const Unordered& flight) { return flight.op->ticket; });
      if (awaited != stream.end()) stream.erase(stream.begin(), awaited + 1);
    }
  }

  void check_pair(const Segment& segment, const Unordered& earlier, const Op& op,
                  const std::vector<Use>& uses) const {
    const auto changes = [](const Use& use) {
      return writes(use.access) || use.access == Access::None;
    };
    for (const Use& first : earlier.uses) {
      for (const Use& second : uses) {
        if ((changes(first) || changes(second)) && share_bytes(first.view, second.view)) {
          reject(segment, cat(op.spec->name, " on ", program_.buffer(second.view.buffer).name,
                              " races with ", earlier.op->spec->name, " on ",
                              program_.buffer(first.view.buffer).name));
        }
      }
    }
  }

  [[nodiscard]] bool share_bytes(const View& a, const View& b) const {
    if (a.buffer == b.buffer) return a.overlaps(b);
    const Buffer& of_a = program_.buffer(a.buffer);
    const Buffer& of_b = program_.buffer(b.buffer);
    const int64_t a_start = plan_.offsets[index_of(a.buffer)];
    const int64_t b_start = plan_.offsets[index_of(b.buffer)];
    return of_a.arena == of_b.arena && a_start < b_start + of_b.bytes() &&
           b_start < a_start + of_a.bytes();
  }

  const Program& program_;
  const MemoryPlan& plan_;
  std::array<std::deque<Unordered>, 3> unordered_;  ///< By stream: what compute has not waited for.
};

}  // namespace

void check_races(const Program& program, const MemoryPlan& plan) {
  RaceChecker checker(program, plan);
  for (const Segment& segment : program.segments) checker.check(segment);
}

}  // namespace trimtab
