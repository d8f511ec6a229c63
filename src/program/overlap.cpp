#include "program/overlap.h"

#include <algorithm>
#include <array>
#include <deque>
#include <limits>

#include "ops/kinds/collectives.h"
#include "ops/kinds/control.h"
#include "ops/op.h"

namespace trimtab {
namespace {

/// Numbers the stretches that still have ops from 0, without gaps.
void renumber(std::vector<Draft>& drafts) {
  int previous = -1;
  int number = -1;
  for (Draft& draft : drafts) {
    if (draft.stretch != previous) ++number;
    previous = draft.stretch;
    draft.stretch = number;
  }
}

void hoist_prefetches(std::vector<Draft>& drafts) {
  for (auto draft = drafts.begin(); draft != drafts.end(); ++draft) {
    if (!draft->early) continue;
    const auto holds_back = [&](const Draft& other) {
      return other.early || other.stretch < draft->stretch - 1 || other.op.is<ops::Barrier>() ||
             conflict(other.op, draft->op);
    };
    auto place = draft;
    while (place != drafts.begin() && !holds_back(*(place - 1))) --place;
    draft->stretch = place == draft ? draft->stretch : place->stretch;
    std::rotate(place, draft, draft + 1);
  }
}

/// Appends ops, and puts in the awaits that they need.
class Sequence {
 public:
  static constexpr int kNever = std::numeric_limits<int>::max();

  explicit Sequence(const Program& program) : program_(program) {}

  void append(Draft draft) {
    Op& op = draft.op;
    for (std::size_t stream = 0; stream < flights_.size(); ++stream) {
      await_through_last(flights_[stream], [&](const Flight& flight) {
        return flight.last_stretch < draft.stretch || op.is<ops::Barrier>() ||
               (stream != index_of(op.stream) && conflict(ops_[flight.position], op));
      });
    }
    if (op.stream != Stream::Compute) {
      op.ticket = ++tickets_;
      const bool bounded = !draft.early && holds_segment_buffer(op);
      flights_[index_of(op.stream)].push_back({ops_.size(), bounded ? draft.stretch + 1 : kNever});
    }
    ops_.push_back(std::move(op));
  }

  std::vector<Op> finish() && {
    for (auto& flights : flights_) await_through_last(flights, [](const Flight&) { return true; });
    return std::move(ops_);
  }

 private:
  struct Flight {
    std::size_t position;
    int last_stretch;
  };

  [[nodiscard]] bool holds_segment_buffer(const Op& op) const {
    bool holds = false;
    for_each_view(op, [&](const View& view) {
      holds |= program_.buffer(view.buffer).scope == Scope::Segment;
    });
    return holds;
  }

  /// A stream runs in order, so waiting for one of its ops ends all before it.
  template <class Due>
  void await_through_last(std::deque<Flight>& flights, const Due& due) {
    auto count = flights.rend() - std::find_if(flights.rbegin(), flights.rend(), due);
    for (; count > 0; --count, flights.pop_front()) {
      const int ticket = ops_[flights.front().position].ticket;
      ops_.emplace_back(make_op<ops::Await>({})).ticket = ticket;
    }
  }

  const Program& program_;
  std::vector<Op> ops_;
  std::array<std::deque<Flight>, 3> flights_;  ///< By stream.
  int tickets_ = 0;
};

}  // namespace

std::vector<Op> overlap(const Program& program, std::vector<Draft> drafts) {
  renumber(drafts);
  hoist_prefetches(drafts);
  Sequence sequence(program);
  for (Draft& draft : drafts) sequence.append(std::move(draft));
  return std::move(sequence).finish();
}

}  // namespace trimtab
