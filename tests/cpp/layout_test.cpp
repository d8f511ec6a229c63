// Programs for several ranks and for offload. Their numbers are tested with real processes, in
// tests/python/test_ranks.py.

#include <doctest/doctest.h>

#include <algorithm>
#include <numeric>
#include <random>

#include "core/text.h"
#include "ops/kinds/add.h"
#include "ops/kinds/collectives.h"
#include "ops/kinds/control.h"
#include "ops/kinds/copy.h"
#include "ops/kinds/matmul.h"
#include "ops/kinds/norm.h"
#include "ops/kinds/residual.h"
#include "ops/kinds/sum.h"
#include "ops/op.h"
#include "program/verifier.h"
#include "support.h"

namespace trimtab::test {
namespace {

Job compiled(const Distribution& distribution, const std::vector<std::string>& lora = {}) {
  JobSettings settings = small_job(lora);
  settings.distribution = distribution;
  return compile_job(settings, {256, 2});
}

template <class Kind>
int64_t count(const Job& job, std::size_t segment) {
  return std::ranges::count_if(job.program.segments[segment].ops, is<Kind>);
}

/// How many ops of the kind have a layer's matmul or attention run while they are in flight.
template <class Kind>
int64_t overlapped(const Job& job, std::size_t segment) {
  const std::vector<Op>& ops = job.program.segments[segment].ops;
  int64_t found = 0;
  for (auto op = ops.begin(); op != ops.end(); ++op) {
    if (!is<Kind>(*op)) continue;
    const auto await = std::ranges::find(op + 1, ops.end(), op->ticket, &Op::ticket);
    found += static_cast<int>(std::ranges::count_if(op, await, is<ops::Matmul>) > 0);
  }
  return found;
}

TEST_CASE("each stage shards one more kind of state") {
  const auto held = [](int stage, Purpose purpose) {
    const Job job = compiled({{3, 3}, stage});
    int64_t bytes = 0;
    for (const Buffer& buffer : job.program.buffers) {
      if (buffer.purpose == purpose && buffer.scope != Scope::Segment &&
          buffer.name.starts_with("block"))
        bytes += buffer.bytes();
    }
    return bytes;
  };
  for (int stage = 0; stage <= 3; ++stage) {
    CHECK(held(stage, Purpose::Optimizer) * (stage >= 1 ? 3 : 1) == held(0, Purpose::Optimizer));
    CHECK(held(stage, Purpose::Gradients) * (stage >= 2 ? 3 : 1) == held(0, Purpose::Gradients));
    CHECK(held(stage, Purpose::Weights) * (stage >= 3 ? 3 : 1) == held(0, Purpose::Weights));
  }
}

TEST_CASE("gathers, copies and reductions run beside the layers") {
  const Job zero3 = compiled({{2, 2}, 3});
  const std::size_t segment = zero3.segments.micro_batch;
  // Once forward and once backward, also for a recomputed layer; the embedding; the head.
  CHECK(count<ops::AllGather>(zero3, segment) == 2 * 4 + 2);
  // The first two have no layer before them.
  CHECK(overlapped<ops::AllGather>(zero3, segment) == 2 * 4);
  // The lowest layer's and the embedding's have no layer after them.
  CHECK(overlapped<ops::ReduceScatter>(zero3, segment) == 4);

  const Job zero0 = compiled({{2, 2}, 0});
  CHECK(count<ops::AllReduce>(zero0, zero0.segments.micro_batch) == 0);
  CHECK(overlapped<ops::AllReduce>(zero0, zero0.segments.last_micro_batch) == 4);

  const Job offloaded = compiled({.parameters = Offload::Disk});
  CHECK(overlapped<ops::Copy>(offloaded, offloaded.segments.eval_micro_batch) == 4);
}

TEST_CASE("beside a GPU, no prefetch of weights queues behind a sum on the host") {
  for (const Distribution& distribution : {Distribution{{}, 2, Offload::Host, Offload::Host},
                                           {{2, 2}, 2, Offload::Host, Offload::Host},
                                           {{2, 2}, 3, Offload::Host, Offload::None},
                                           {{2, 2}, 3, Offload::Disk, Offload::Disk}}) {
    CAPTURE(distribution.zero_stage);
    JobSettings settings = small_job();
    settings.target = {Device::Cuda, Kernels::Cuda};
    settings.distribution = distribution;
    const Job job = compile_job(settings, {256, 0});
    const Program& program = job.program;
    std::array<int, 3> layer_sums{};
    std::array<int, 3> prefetches{};
    for (const Op& op : program.segments[job.segments.micro_batch].ops) {
      if (op.stream == Stream::Compute) continue;
      const Buffer& buffer = program.buffer(op.operands.back().buffer);
      const auto holds = [&](const DecoderLayer& layer) {
        return buffer.name.starts_with(cat("block", layer.block, "."));
      };
      if (buffer.purpose == Purpose::Weights) ++prefetches[index_of(op.stream)];
      if (op.is<ops::Add>() && std::ranges::any_of(job.model.layers, holds))
        ++layer_sums[index_of(op.stream)];
    }
    CHECK(std::reduce(layer_sums.begin(), layer_sums.end()) == 4);
    CHECK(std::reduce(prefetches.begin(), prefetches.end()) >= 8);
    for (const std::size_t stream : {1, 2}) CHECK(layer_sums[stream] * prefetches[stream] == 0);
  }
}

TEST_CASE("no weight is gathered for a backward that does not run") {
  const Job job = compiled({{2, 2}, 3}, {"model.layers.3.mlp.down_proj"});
  // The frozen blocks forward, and the adapter forward and backward.
  CHECK(count<ops::AllGather>(job, job.segments.micro_batch) == 6 + 2);
}

TEST_CASE("property: any layout compiles, and no offload adds to what the device holds") {
  for (unsigned seed = 0; seed < 300; ++seed) {
    CAPTURE(seed);
    std::mt19937 random(seed);
    const auto pick = [&](std::initializer_list<int> options) {
      return options.begin()[random() % options.size()];
    };
    const int layers = pick({1, 2, 5});
    JobSettings settings =
        pick({0, 1}) == 0 ? small_job() : small_job({"model.layers.0.mlp.up_proj"});
    settings.model.config =
        cat(R"({"model_type": "llama", "num_attention_heads": 4, "num_hidden_layers": )", layers,
            R"(, "vocab_size": )", pick({100, 3001, 152064}), R"(, "hidden_size": )",
            pick({64, 1024}), R"(, "intermediate_size": )", pick({100, 4096}),
            R"(, "tie_word_embeddings": )", pick({0, 1}) == 0 ? "true}" : "false}");
    settings.compute_dtype = static_cast<DType>(pick({0, 1}));
    const int local = pick({1, 2, 3, 8});
    settings.distribution = {{local * pick({1, 1, 2}), local},
                             pick({0, 1, 2, 3}),
                             static_cast<Offload>(pick({0, 0, 1, 2})),
                             static_cast<Offload>(pick({0, 0, 1, 2})),
                             pick({0, 1}) == 1};
    const Choices choices{pick({200, 4096}), pick({0, 1, layers})};
    const auto peak = [&](const auto& change) {
      JobSettings changed = settings;
      change(changed.distribution);
      int64_t most = 0;
      const Job job = compile_job(changed, choices);
      for (const PhaseMemory& phase : job.plan.phases)
        most = std::max(most, std::reduce(phase.purpose_bytes.begin(), phase.purpose_bytes.end()));
      return most;
    };
    const int64_t with = peak([](Distribution&) {});
    CHECK(with <= peak([](Distribution& d) { d.optimizer = Offload::None; }));
    CHECK(with <= peak([](Distribution& d) { d.parameters = Offload::None; }));
    CHECK(with <= peak([](Distribution& d) { d.offload_activations = false; }));
  }
}

TEST_CASE("the verifier rejects a distributed program with one thing broken") {
  // Two nodes of two, each with one host copy of the weights.
  Job job = compiled({{4, 2}, 2, Offload::Disk, Offload::Host});
  std::vector<Op>& update = job.program.segments[job.segments.update].ops;
  std::vector<Op>& batch = job.program.segments[job.segments.micro_batch].ops;
  const auto shared = [&](const View& view) {
    return is_shared(job.program.buffer(view.buffer).arena);
  };
  const auto publish = std::ranges::find_if(
      update, [&](const Op& op) { return op.is<ops::Copy>() && shared(op.as<ops::Copy>().out); });
  std::string expected;

  SUBCASE("no barrier between reading shared weights and writing them") {
    update.erase(std::ranges::find_if(update.begin() + 1, update.end(), is<ops::Barrier>));
    expected = "is written while other ranks may still read it";
  }
  SUBCASE("no barrier after the update") {
    REQUIRE(update.back().is<ops::Barrier>());
    update.pop_back();
    expected = "is written after the segment's last barrier";
  }
  SUBCASE("every rank writes the same part") {
    operand(*publish, "out").part_stride = 0;
    expected = "is written outside the rank's own part";
  }
  SUBCASE("shared weights are read before the barrier") {
    Op back = *publish;
    std::swap(operand(back, "in"), operand(back, "out"));
    operand(back, "in").part_stride = 0;
    back.ticket = -1;
    update.insert(publish + 1, back);
    expected = "is read while other ranks may still write it";
  }
  SUBCASE("a collective leaves the communication stream") {
    job.program.segments[job.segments.eval_reduce].ops.front().stream = Stream::Copy;
    expected = "must run on the communication stream";
  }
  SUBCASE("a collective spans too few ranks") {
    Op& op = *std::ranges::find_if(batch, is<ops::ReduceScatter>);
    operand(op, "part") = operand(op, "whole").share(8);
    expected = "is not cut into a part for each rank";
  }
  SUBCASE("weights are used before they have arrived") {
    batch.erase(std::ranges::find_if(batch, is<ops::Await>));
    expected = "is in flight";
  }
  SUBCASE("a kernel works on the disk") {
    std::ranges::find(job.program.buffers, "vectors.mean", &Buffer::name)->arena = Arena::Disk;
    expected = "is on disk";
  }
  check_rejected([&] { verify(job.program); }, expected);
}

TEST_CASE("a tensor group meets twice in a layer's forward, and twice in its backward") {
  Distribution distribution{{2, 2, 2}};
  const auto in_training = [&]<class Kind>(Kind) {
    JobSettings settings = small_job();
    settings.distribution = distribution;
    const Job job = compile_job(settings, {255, 0});
    return count<Kind>(job, job.segments.micro_batch);
  };
  // And for the embedding, the head's statistics and the head's backward.
  CHECK(in_training(ops::AllReduce{}) == 4 * 4 + 3);
  // All but the last layer's second residual are followed by a norm of the same tokens.
  CHECK(in_training(ops::ResidualNorm{}) == 7);
  CHECK(in_training(ops::Residual{}) == 1);
  distribution.sequence_parallel = true;
  CHECK(in_training(ops::AllReduce{}) == 1);
  CHECK(in_training(ops::ScatterTokens{}) == 4 * 4 + 2);
  // A weight's gradient gathers its input again, which is never kept whole.
  CHECK(in_training(ops::GatherTokens{}) == 4 * 6 + 2);
}

TEST_CASE("the verifier rejects a tensor group's program with one thing broken") {
  Job job = compiled({.mesh = {4, 4, 2}, .zero_stage = 3, .sequence_parallel = true});
  std::vector<Op>& ops = job.program.segments[job.segments.micro_batch].ops;
  const auto gather = std::ranges::find_if(ops, is<ops::GatherTokens>);
  std::string expected;
  SUBCASE("its collective runs on the data axis's stream") {
    gather->stream = Stream::Communication;
    expected = "must run on the compute stream";
  }
  SUBCASE("the shares do not make up the tokens") {
    job.program.mesh = {{8, 8, 4}};
    expected = "is not cut into a part for each rank";
  }
  SUBCASE("a layer gets only the rank's share of the tokens") {
    operand(*std::ranges::find_if(gather, ops.end(), is<ops::Matmul>), "a") =
        operand(*gather, "share");
    expected = "out: expected F32[share<=128";
  }
  check_rejected([&] { verify(job.program); }, expected);
}

TEST_CASE("a rank's own part does not vouch for the whole") {
  const auto rejected_without_gather = [](int stage, std::size_t SegmentIds::* segment,
                                          const std::string& words) {
    Job job = compiled({{2, 2}, stage});
    std::vector<Op>& ops = job.program.segments[job.segments.*segment].ops;
    const int ticket = std::ranges::find_if(ops, is<ops::AllGather>)->ticket;
    std::erase_if(ops, [&](const Op& op) { return op.ticket == ticket; });
    check_rejected([&] { verify(job.program); }, words);
  };
  rejected_without_gather(3, &SegmentIds::micro_batch,
                          "block0.weights@device is read before it is written");
  rejected_without_gather(1, &SegmentIds::update,
                          "block0.weights is updated in parts, but not gathered");

  Job job = compiled({{2, 2}, 1});
  std::vector<Op>& ops = job.program.segments[job.segments.reduce].ops;
  View& summed = operand(*std::ranges::find_if(ops.rbegin(), ops.rend(), is<ops::Sum>), "in");
  summed = whole(job.program, summed.buffer);
  check_rejected([&] { verify(job.program); }, "is read where only the rank's own part is current");
}

}  // namespace
}  // namespace trimtab::test
