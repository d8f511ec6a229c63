// A GPU's program, with its streams and events, rehearsed on the CPU. The same on several ranks is
// in tests/python/test_gpu_rehearsal.py.

#include <doctest/doctest.h>
#include <sys/mman.h>

#include <algorithm>

#include "core/text.h"
#include "memory/race_checker.h"
#include "program/verifier.h"
#include "support.h"
#include "train/session.h"
#include "trimtab/error.h"

namespace trimtab::test {
namespace {

Job rehearsed(const Distribution& distribution, bool lora = false) {
  JobSettings settings = lora ? small_job({"model.layers.1.mlp.up_proj", "lm_head"}) : small_job();
  settings.distribution = distribution;
  settings.longest_row = 20;
  settings.target.apart = true;
  return compile_job(settings, {32, 3});
}

const Distribution kOffloaded{{}, 2, Offload::Disk, Offload::Host, true, 2};

using MakeStreams = decltype(Seat::make_streams);

MakeStreams adversary(std::uint64_t seed) {
  return [seed](Streams::Runner runner) { return adversarial_streams(seed, std::move(runner)); };
}

Seat seat_with(const MakeStreams& make_streams) {
  static const int disk = memfd_create("disk", 0);
  return {.files = {.disk = cat("/proc/self/fd/", disk)}, .make_streams = make_streams};
}

/// The losses and norms of two steps, and an evaluation; nothing if a step fails.
std::vector<double> results(const Job& job, const MakeStreams& make_streams) {
  const RowFile file = random_rows({20, 13, 7, 2});
  const RowList rows = {0, 1, 2, 3};
  Session session(job, WeightSource(job.settings.model, {}, {}), {.poison = true},
                  seat_with(make_streams));
  std::vector<double> numbers;
  try {
    for (int64_t step = 1; step <= 2; ++step) {
      const StepResult result = session.train_step(file, rows, step, 1e-2);
      numbers.insert(numbers.end(), {result.loss, result.grad_norm.value_or(0)});
    }
  } catch (const Error&) {  // a loss that is not finite, or a kernel that refuses damaged inputs
    return {};
  }
  numbers.push_back(session.loss_sum(file, rows));
  return numbers;
}

/// Passes all on to an adversary but some waits, and counts.
class Tampered final : public Streams {
 public:
  Tampered(std::unique_ptr<Streams> inner, bool forks, int& synchronizations)
      : inner_(std::move(inner)), forks_(forks), synchronizations_(synchronizations) {}

  void launch(const Op& op, bool on_host) override { inner_->launch(op, on_host); }
  void record(Stream stream, int event) override { inner_->record(stream, event); }
  void wait(Stream stream, int event) override {
    if (forks_ || stream == Stream::Compute) inner_->wait(stream, event);
  }
  void synchronize() override {
    ++synchronizations_;
    inner_->synchronize();
  }

 private:
  std::unique_ptr<Streams> inner_;
  bool forks_;
  int& synchronizations_;
};

MakeStreams tampered(bool forks, int& synchronizations) {
  return [forks, &synchronizations](Streams::Runner runner) {
    return std::make_unique<Tampered>(adversarial_streams(1, std::move(runner)), forks,
                                      synchronizations);
  };
}

TEST_CASE("no legal order of the streams changes a bit") {
  for (const Distribution& distribution : {kOffloaded,
                                           {{}, 0, Offload::Host, Offload::Disk, true, 3},
                                           {{}, 3, Offload::Host, Offload::None}}) {
    for (const bool lora : {false, true}) {
      const Job job = rehearsed(distribution, lora);
      JobSettings plain = job.settings;
      plain.target.apart = false;
      const std::vector<double> expected = results(compile_job(plain, job.choices), {});
      REQUIRE(expected.size() == 5);
      for (std::uint64_t seed = 0; seed < 5; ++seed) {
        CAPTURE(seed);
        CHECK(results(job, adversary(seed)) == expected);
      }
    }
  }
}

TEST_CASE("with one await removed, a run fails exactly if the race checker has said so") {
  const Job sound = rehearsed(kOffloaded);
  const std::vector<double> expected = results(sound, {});
  const std::vector<Op>& ops = sound.program.segments[sound.segments.micro_batch].ops;
  int needed = 0;
  for (auto await = ops.begin(); await != ops.end(); ++await) {
    // Of several in a row, the last stands for all.
    if (await->kind != OpKind::Await || (await + 1)->kind == OpKind::Await) continue;
    Job job = sound;
    std::vector<Op>& broken = job.program.segments[job.segments.micro_batch].ops;
    broken.erase(broken.begin() + (await - ops.begin()));
    CAPTURE(await->ticket);
    check_rejected([&] { check_races(job.program, job.plan); }, "races with");
    CHECK(results(job, adversary(0)) != expected);
    ++needed;
  }
  CHECK(needed > 15);
}

TEST_CASE("a run fails if other streams do not wait for compute") {
  const Job job = rehearsed(kOffloaded);
  int count = 0;
  const std::vector<double> expected = results(job, {});
  REQUIRE(expected.size() == 5);
  CHECK(results(job, tampered(/*forks=*/true, count)) == expected);
  CHECK(results(job, tampered(/*forks=*/false, count)) != expected);
}

TEST_CASE("the host waits for the device only at the end of a micro-batch") {
  const Job job = rehearsed(kOffloaded);
  int count = 0;
  Executor executor(job.program, job.plan, kernels_for(job.settings.target), /*poison=*/false,
                    seat_with(tampered(/*forks=*/true, count)));
  for (const std::size_t segment : {job.segments.micro_batch, job.segments.eval_micro_batch}) {
    count = 0;
    executor.run(segment, {}, {}, [](const Call&) {});
    CHECK(count == 1);
  }
}

TEST_CASE("the race checker sees bytes that two buffers share") {
  Job job = rehearsed(kOffloaded);
  const std::vector<Op>& ops = job.program.segments[job.segments.micro_batch].ops;
  const auto matmul = std::ranges::find(ops, OpKind::Matmul, &Op::kind);
  const auto prefetch = std::find_if(
      std::make_reverse_iterator(matmul), ops.rend(),
      [](const Op& op) { return op.stream == Stream::Copy && op.operands[1].rows.fixed(); });
  job.plan.offsets[index_of(matmul->operands[4].buffer)] =
      job.plan.offsets[index_of(prefetch->operands[1].buffer)] + kAlignment;
  check_rejected([&] { check_races(job.program, job.plan); }, "races with copy on block");
}

TEST_CASE("the verifier keeps the host out of a GPU's memory") {
  for (const Offload offload : {Offload::None, Offload::Disk}) {
    JobSettings settings = small_job();
    settings.distribution.parameters = offload;
    Program program = compile_job(settings, {256, 0}).program;
    program.target.apart = true;
    check_rejected([&] { verify(program); }, "where the host cannot read or write it");
  }
}

}  // namespace
}  // namespace trimtab::test
