// A GPU's program, with its streams and events, rehearsed on the CPU. The same on several ranks is
// in tests/python/test_gpu_rehearsal.py.

#include <c10/util/ScopeExit.h>
#include <doctest/doctest.h>
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <bit>
#include <csignal>
#include <filesystem>
#include <random>

#include "core/text.h"
#include "memory/race_checker.h"
#include "ops/kinds/control.h"
#include "ops/kinds/copy.h"
#include "ops/kinds/matmul.h"
#include "program/verifier.h"
#include "runtime/gpu_memory.h"
#include "runtime/library_errors.h"
#include "support.h"
#include "train/session.h"
#include "trimtab/error.h"

namespace trimtab::test {
namespace {

Job rehearsed(const Distribution& distribution, bool lora = false) {
  JobSettings settings = lora ? small_job({"model.layers.1.mlp.up_proj", "lm_head"}) : small_job();
  settings.distribution = distribution;
  settings.longest_row = 20;
  settings.simulates_gpu = true;
  return compile_job(settings, {32, 3});
}

const Distribution kOffloaded{{}, 2, Offload::Disk, Offload::Host, true, 2};

using MakeStreams = decltype(RankResources::make_streams);

MakeStreams adversary(std::uint64_t seed) {
  return [seed](Streams::Runner runner) { return adversarial_streams(seed, std::move(runner)); };
}

RankResources resources_with(const MakeStreams& make_streams) {
  static const int disk = memfd_create("disk", 0);
  return {.files = {.disk = cat("/proc/self/fd/", disk)}, .make_streams = make_streams};
}

/// The losses and norms of two steps, and an evaluation; nothing if a step fails.
std::vector<double> results(const Job& job, const MakeStreams& make_streams) {
  const RowFile file = random_rows({20, 13, 7, 2});
  const RowList rows = {0, 1, 2, 3};
  Session session(job, WeightSource(job.settings.model, {}, {}), {}, resources_with(make_streams),
                  nullptr, {.poison = true});
  std::vector<double> numbers;
  try {
    for (int64_t step = 1; step <= 2; ++step) {
      const StepResult result = session.train_step(file, rows, step, 1e-2);
      numbers.insert(numbers.end(), {result.loss, result.grad_norm.value_or(0)});
    }
  } catch (const Error&) {  // a loss that is not finite, or a kernel that refuses damaged inputs
    return {};
  }
  numbers.push_back(session.evaluate(file, rows).at(kLoss).sum);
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
      plain.simulates_gpu = false;
      const std::vector<double> expected = results(compile_job(plain, job.choices), {});
      REQUIRE(expected.size() == 5);
      for (std::uint64_t seed = 0; seed < 5; ++seed) {
        CAPTURE(seed);
        CHECK(results(job, adversary(seed)) == expected);
      }
    }
  }
}

TEST_CASE("nor does it where weights are unpacked beside the matmul before") {
  JobSettings settings = small_job({"model.layers.1.mlp.up_proj"});
  settings.model.quantisation = Quantisation::NestedNf4;
  settings.target.kernels = Kernels::Aten;
  settings.longest_row = 20;
  const std::vector<double> expected = results(compile_job(settings, {32, 0}), {});
  REQUIRE(expected.size() == 5);
  settings.simulates_gpu = true;
  const Job job = compile_job(settings, {32, 0});
  REQUIRE(std::ranges::any_of(job.program.segments[job.segments.micro_batch].ops, is<ops::Await>));
  for (std::uint64_t seed = 0; seed < 3; ++seed) CHECK(results(job, adversary(seed)) == expected);
}

TEST_CASE("nor where rows go in offloaded tiles, whose copies the race checker sees") {
  for (const bool on_disk : {false, true}) {
    JobSettings settings = small_job();
    settings.longest_row = 20;
    settings.distribution = {.offload_activations = true, .activations_on_disk = on_disk};
    const std::vector<double> expected = results(compile_job(settings, {6, 0}), {});
    REQUIRE(expected.size() == 5);
    settings.simulates_gpu = true;
    Job job = compile_job(settings, {6, 0});
    for (std::uint64_t seed = 0; seed < 3; ++seed) CHECK(results(job, adversary(seed)) == expected);

    // The last tile's result is still on its way out when the next is written.
    std::erase_if(job.program.segments[job.segments.tiles.layers[1].forward].ops, is<ops::Await>);
    check_rejected([&] { check_races(job.program, job.plan); }, "races with");
  }
}

TEST_CASE("with one await removed, a run fails exactly if the race checker has said so") {
  const Job sound = rehearsed(kOffloaded);
  const std::vector<double> expected = results(sound, {});
  const std::vector<Op>& ops = sound.program.segments[sound.segments.micro_batch].ops;
  int needed = 0;
  for (auto await = ops.begin(); await != ops.end(); ++await) {
    if (!await->is<ops::Await>()) continue;
    // Of several in a row for one stream, the last stands for all.
    const auto stream_of = [&](const Op& op) {
      return std::ranges::find(ops, op.ticket, &Op::ticket)->stream;
    };
    if ((await + 1)->is<ops::Await>() && stream_of(await[1]) == stream_of(*await)) continue;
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
                    resources_with(tampered(/*forks=*/true, count)));
  for (const std::size_t segment : {job.segments.micro_batch, job.segments.eval_micro_batch}) {
    count = 0;
    executor.run(segment, {}, {}, [](const Call&) {});
    CHECK(count == 1);
  }
}

TEST_CASE("the race checker sees bytes that two buffers share") {
  Job job = rehearsed(kOffloaded);
  const std::vector<Op>& ops = job.program.segments[job.segments.micro_batch].ops;
  const auto matmul = std::ranges::find_if(ops, is<ops::Matmul>);
  const auto prefetch =
      std::find_if(std::make_reverse_iterator(matmul), ops.rend(), [](const Op& op) {
        return op.stream == Stream::Copy && op.as<ops::Copy>().out.rows.fixed();
      });
  job.plan.offsets[index_of(matmul->as<ops::Matmul>().out.buffer)] =
      job.plan.offsets[index_of(prefetch->as<ops::Copy>().out.buffer)] + kAlignment;
  check_rejected([&] { check_races(job.program, job.plan); }, "races with copy on block");
}

TEST_CASE("the verifier keeps the host out of a GPU's memory") {
  for (const Offload offload : {Offload::None, Offload::Disk}) {
    JobSettings settings = small_job();
    settings.distribution.parameters = offload;
    Program program = compile_job(settings, {256, 0}).program;
    program.simulates_gpu = true;
    check_rejected([&] { verify(program); }, "where the host cannot read or write it");
  }
}

TEST_CASE("beside a GPU, offloaded gradients are summed on all threads but one") {
  const auto threads_started = [](bool simulates_gpu) {
    const auto count = [] {
      return std::ranges::distance(std::filesystem::directory_iterator("/proc/self/task"));
    };
    JobSettings settings = small_job();
    settings.distribution = {{}, 2, Offload::Host};
    settings.target = {.threads = 4};
    settings.simulates_gpu = simulates_gpu;
    const Job job = compile_job(settings, {200, 0});
    Session session(job, WeightSource(settings.model, {}, {}), {});
    const auto before = count();
    session.train_step(random_rows({20}), {0}, 1, 1e-2);
    return count() - before;
  };
  CHECK(threads_started(/*simulates_gpu=*/false) <= 0);
  CHECK(threads_started(/*simulates_gpu=*/true) >= 2);  // beside the stream's own
}

TEST_CASE("a failed write to an offload file names its folder") {
  const Job job = rehearsed(kOffloaded);
  const std::filesystem::path folder = std::filesystem::temp_directory_path();
  const int disk = open(folder.c_str(), O_TMPFILE | O_RDWR, 0600);
  const RankResources resources{.files = {.disk = cat("/proc/self/fd/", disk)}};
  const Arenas arenas(job.program, job.plan, 0, resources.files);
  const std::vector<Op>& ops = job.program.segments[job.segments.begin].ops;
  const Op& write = *std::ranges::find_if(ops, is<ops::Copy>);

  rlimit before{};
  getrlimit(RLIMIT_FSIZE, &before);
  const rlimit none{0, before.rlim_max};
  const auto handler = std::signal(SIGXFSZ, SIG_IGN);
  check_rejected(
      [&] {
        setrlimit(RLIMIT_FSIZE, &none);
        const auto restore = c10::make_scope_exit([&] { setrlimit(RLIMIT_FSIZE, &before); });
        arenas.copy(write.as<ops::Copy>().in, write.as<ops::Copy>().out, {}, nullptr);
      },
      cat("cannot write the offload file in ", std::filesystem::canonical(folder).string(), ": "));
  static_cast<void>(std::signal(SIGXFSZ, handler));
  close(disk);
}

TEST_CASE("property: each run of a copy lies in one pinned piece, and the runs cover it") {
  std::mt19937_64 random(1);
  for (int trial = 0; trial < 200; ++trial) {
    const auto host = static_cast<std::intptr_t>(random() >> 18U);
    const auto device = trial % 2 == 0 ? host : static_cast<std::intptr_t>(random() >> 18U);
    const auto bytes = static_cast<int64_t>(random() >> (24 + random() % 40));  // up to 1 TiB
    int64_t covered = 0;
    bool sound = true;
    gpu::for_pinned_pieces(std::bit_cast<void*>(device), std::bit_cast<void*>(host), bytes,
                           [&](int64_t offset, int64_t count) {
                             sound &= offset == covered && count > 0;
                             covered += count;
                             for (const std::intptr_t start : {host, device})
                               sound &= (start + offset) / gpu::kPinnedPiece ==
                                        (start + covered - 1) / gpu::kPinnedPiece;
                           });
    CHECK(sound);
    CHECK(covered == bytes);
  }
}

TEST_CASE("a library's error keeps its cause, and loses its frames and advice") {
  CHECK(cause_of("NCCL error in: /src/NCCLUtils.cpp:94, unhandled cuda error, NCCL version 2.28.9\n"
                 "ncclUnhandledCudaError: Call to CUDA function failed.\nLast error:\n"
                 "Cuda failure 101 'invalid device ordinal'\n"
                 "Exception raised from create at /src/NCCLUtils.cpp:94:\nframe #0: c10") ==
        "unhandled cuda error, NCCL version 2.28.9 ncclUnhandledCudaError: Call to CUDA function "
        "failed. Last error: Cuda failure 101 'invalid device ordinal'");
  CHECK(cause_of("[/src/pair.cc:544] Connection closed by peer [::1]:4. This is typically") ==
        "Connection closed by peer [::1]:4");
}

TEST_CASE("whichever library finds the GPU full, a segment fails with the remedy") {
  const Job job = compile_job(small_job(), {200, 0});
  Executor executor(job.program, job.plan, kernels_for(job.settings.target), /*poison=*/false);
  const auto run = [&](const char* message) {
    executor.run(job.segments.load, {}, {}, [&](const Call&) { throw std::range_error(message); });
  };
  for (const char* message :
       {"CUDA out of memory. Tried to allocate 20.00 MiB. GPU 0 has",
        "CUDA error: out of memory\nCUDA kernel errors might be asynchronously reported",
        "CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`",
        "a CUDA kernel failed to launch: out of memory",
        "NCCL error in: a.cpp:1, cuda error\nLast error:\nCuda failure 2 'out of memory'",
        "NCCL error in: a.cpp:1, cuda error\nLast error:\nFailed to CUDA calloc 8 bytes"}) {
    CHECK_THROWS_AS(run(message), OutOfMemory);
    check_rejected([&] { run(message); }, "set device_memory below");
  }
  CHECK_THROWS_AS(run("CUDA error: misaligned address"), std::range_error);
}

}  // namespace
}  // namespace trimtab::test
