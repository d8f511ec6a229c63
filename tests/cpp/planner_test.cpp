#include "memory/planner.h"

#include <doctest/doctest.h>

#include <algorithm>
#include <numeric>
#include <random>

#include "core/text.h"
#include "memory/offsets.h"
#include "memory/overlap_checker.h"
#include "ops/kinds/host.h"
#include "ops/kinds/zero.h"
#include "program/builder.h"
#include "program/verifier.h"
#include "runtime/executor.h"
#include "support.h"

namespace trimtab::test {
namespace {

int64_t between(std::mt19937& random, int64_t least, int64_t most) {
  return least + static_cast<int64_t>(random() % static_cast<std::uint32_t>(most - least + 1));
}

TEST_CASE("property: offsets never collide, and waste little") {
  for (unsigned seed = 0; seed < 300; ++seed) {
    CAPTURE(seed);
    std::mt19937 random(seed);
    constexpr int64_t kTime = 60;
    std::vector<Request> requests(static_cast<std::size_t>(between(random, 1, 80)));
    std::vector<int64_t> live(2 * kTime);
    for (Request& request : requests) {
      const int64_t first = between(random, 0, kTime - 1);
      request = {between(random, 1, 16U << (random() % 17)), first,
                 first + between(random, 0, kTime)};
      for (int64_t t = request.first; t <= request.last; ++t)
        live[t] += round_up(request.bytes, kAlignment);
    }
    const std::vector<int64_t> offsets = assign_offsets(requests);

    int64_t top = 0;
    int faults = 0;
    for (std::size_t i = 0; i < requests.size(); ++i) {
      faults += static_cast<int>(offsets[i] < 0 || offsets[i] % kAlignment != 0);
      top = std::max(top, offsets[i] + requests[i].bytes);
      for (std::size_t j = 0; j < i; ++j) {
        const bool together =
            requests[i].first <= requests[j].last && requests[j].first <= requests[i].last;
        const bool apart = offsets[i] + requests[i].bytes <= offsets[j] ||
                           offsets[j] + requests[j].bytes <= offsets[i];
        faults += static_cast<int>(together && !apart);
      }
    }
    REQUIRE(faults == 0);
    REQUIRE(top <= std::ranges::max(live) * 3 / 2);
  }
}

TEST_CASE("a chain in which each link overlaps the next takes the room of its largest pair") {
  std::vector<Request> chain;
  for (const int64_t size : {5, 8, 8, 8, 8, 5, 8, 8, 8, 8})
    chain.push_back({size * kAlignment, std::ssize(chain), std::ssize(chain) + 1});
  const std::vector<int64_t> offsets = assign_offsets(chain);
  for (std::size_t i = 0; i < chain.size(); ++i)
    CHECK(offsets[i] + chain[i].bytes <= 16 * kAlignment);
}

TEST_CASE("property: every value of a random program survives until it is read") {
  for (unsigned seed = 0; seed < 100; ++seed) {
    CAPTURE(seed);
    std::mt19937 random(seed);
    Builder builder({});
    std::vector<View> readable;
    // A load fills a buffer with its own number, and a store checks that it still holds it.
    const auto write = [&](Scope scope) {
      readable.push_back(
          builder.add_buffer({.name = cat("b", readable.size()),
                              .width = between(random, 1, 2000),
                              .scope = scope,
                              .arena = random() % 4 == 0 ? Arena::Host : Arena::Device}));
      builder.emit<ops::Load>({.out = readable.back()}, {{readable.back().buffer}});
    };
    for (const Phase phase : {Phase::Load, Phase::Train, Phase::Eval, Phase::Save}) {
      const std::size_t of_the_run = phase == Phase::Load ? 3 : readable.size();
      for (int segment = 0; segment < 2; ++segment) {
        builder.begin_segment(phase, "random");
        for (int i = 0; i < 3 && segment == 0; ++i)
          write(phase == Phase::Load ? Scope::Run : Scope::Step);
        const std::size_t lasting = readable.size();
        for (int i = 0; i < 40; ++i) {
          if (random() % 2 == 0) write(Scope::Segment);
          const View view = readable[random() % readable.size()];
          builder.emit<ops::Store>({.in = view}, {{view.buffer}});
        }
        readable.resize(lasting);
      }
      readable.resize(of_the_run);
    }
    const Program program = std::move(builder).finish();
    verify(program);
    const MemoryPlan plan = plan_memory(program);
    check_overlaps(program, plan);

    Executor executor(program, plan, KernelSet("none"), /*poison=*/true);
    int64_t damaged = 0;
    for (std::size_t segment = 0; segment < program.segments.size(); ++segment) {
      executor.run(segment, {}, {}, [&](const Call& call) {
        const bool loads = call.op.is<ops::Load>();
        const Matrix flat = loads ? call.as<ops::Load>().out : call.as<ops::Store>().in;
        const Scratch staging =
            (loads ? call.as<ops::Load>().scratch : call.as<ops::Store>().scratch).staging;
        const std::span values(flat.row<float>(0), flat.cols);
        const auto mark = static_cast<float>(call.op.attrs_as<TransferAttrs>().parameters.front());
        std::fill_n(staging.data, staging.floats, -1.0F);
        if (loads) std::ranges::fill(values, mark);
        damaged += std::ssize(values) - std::ranges::count(values, mark);
      });
    }
    REQUIRE(damaged == 0);
  }
}

TEST_CASE("the overlap checker rejects a real plan with one thing broken") {
  Job job = compile_job(small_job(), {256, 0});
  const auto offset_of = [&](const std::string& name) -> int64_t& {
    const auto buffer = std::ranges::find(job.program.buffers, name, &Buffer::name);
    REQUIRE(buffer != job.program.buffers.end());
    return job.plan.offsets[buffer - job.program.buffers.begin()];
  };
  int64_t& saved = offset_of("model.layers.0.qkv");
  std::string expected = "overlaps";

  SUBCASE("two saved activations share a place") { saved = offset_of("model.layers.2.qkv"); }
  SUBCASE("one starts inside another") { saved = offset_of("model.layers.2.mlp_in") + kAlignment; }
  SUBCASE("an activation lies on a weight") { saved = offset_of("block0.weights"); }
  SUBCASE("an activation lies on a gradient") { saved = offset_of("block1.gradient"); }
  SUBCASE("saving's staging lies on the optimizer") {
    offset_of("store.staging") = offset_of("block1.mean");
  }
  SUBCASE("misaligned") {
    saved += 4;
    expected = "is misaligned";
  }
  SUBCASE("unplaced") {
    saved = kUnplaced;
    expected = "has no place";
  }
  SUBCASE("the peak is understated") {
    job.plan.phases[index_of(Phase::Eval)].arena_bytes[0] -= kAlignment;
    expected = "ends beyond the planned peak";
  }
  check_rejected([&] { check_overlaps(job.program, job.plan); }, expected);
}

TEST_CASE("poison exposes a read of a released buffer") {
  Builder builder({});
  builder.begin_segment(Phase::Load, "early");
  const View value = builder.activation("value", DType::F64, {1}, 1);
  builder.emit<ops::Zero>({.out = value});
  builder.emit<ops::Fetch>({.value = value}, {Result::LossSum});
  Program program = std::move(builder).finish();
  const MemoryPlan plan = plan_memory(program);
  std::swap(program.segments[0].ops[1], program.segments[0].ops[2]);

  for (const bool poison : {false, true}) {
    double seen = 1;
    Executor(program, plan, aten_kernels(), poison).run(0, {}, {}, [&](const Call& call) {
      seen = *call.as<ops::Fetch>().value.row<double>(0);
    });
    CHECK((poison ? std::isnan(seen) : seen == 0));
  }
}

}  // namespace
}  // namespace trimtab::test
