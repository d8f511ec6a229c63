#include "memory/timeline.h"

#include <doctest/doctest.h>

#include <set>

#include "ops/kinds/control.h"
#include "support.h"

namespace trimtab::test {
namespace {

/// Walks the training phase, and keeps a set of the buffers from their first use to their release.
std::vector<PurposeBytes> replayed(const Program& program) {
  std::set<BufferId> alive;
  for (const Segment& segment : program.segments) {
    for (const Op& op : segment.ops) {
      for_each_view(op, [&](const View& view) {
        const Scope scope = program.buffer(view.buffer).scope;
        if (scope == Scope::Run || (scope == Scope::Step && segment.phase == Phase::Train))
          alive.insert(view.buffer);
      });
    }
  }
  std::vector<PurposeBytes> moments;
  for (const Segment& segment : program.segments) {
    if (segment.phase != Phase::Train) continue;
    for (const Op& op : segment.ops) {
      for_each_view(op, [&](const View& view) { alive.insert(view.buffer); });
      PurposeBytes& moment = moments.emplace_back();
      for (const BufferId id : alive) {
        const Buffer& buffer = program.buffer(id);
        if (buffer.arena == Arena::Device) moment[index_of(buffer.purpose)] += buffer.bytes();
      }
      if (op.is<ops::Release>()) alive.erase(op.operands.front().buffer);
    }
  }
  return moments;
}

TEST_CASE("each point of a timeline is the fullest of its ops, however thin it is") {
  for (const int stage : {0, 3}) {
    JobSettings settings = small_job();
    settings.distribution.mesh = {2, 2, 1};
    settings.distribution.zero_stage = stage;
    settings.distribution.optimizer = stage == 3 ? Offload::Host : Offload::None;
    const Job job = compile_job(settings, {256, 1});
    const std::vector<PurposeBytes> moments = replayed(job.program);

    for (const int64_t points : {1, 37, 1'000'000}) {
      CAPTURE(stage);
      CAPTURE(points);
      const std::vector<Stretch> timeline = step_timeline(job.program, points);
      auto start = moments.begin();
      std::vector<PurposeBytes> found;
      std::vector<PurposeBytes> expected;
      for (Stretch stretch : timeline) {
        REQUIRE(stretch.ops <= moments.end() - start);
        REQUIRE(stretch.first_ops.front() == 0);
        stretch.first_ops.push_back(stretch.ops);
        for (std::size_t i = 0; i < stretch.contents.size(); ++i) {
          found.push_back(stretch.contents[i]);
          expected.push_back(*std::ranges::max_element(
              start + stretch.first_ops[i], start + stretch.first_ops[i + 1], {}, total));
        }
        start += stretch.ops;
      }
      CHECK((start == moments.end()));
      CHECK((found == expected));
      CHECK(std::ssize(found) <= points + std::ssize(timeline));
      CHECK((std::ranges::max(found, {}, total) ==
             job.plan.phases[index_of(Phase::Train)].purpose_bytes));
    }
  }
}

}  // namespace
}  // namespace trimtab::test
