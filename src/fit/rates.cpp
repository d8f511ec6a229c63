#include "fit/rates.h"

#include <algorithm>
#include <filesystem>
#include <fstream>
#include <utility>

#include "core/stopwatch.h"
#include "memory/planner.h"
#include "ops/cost.h"
#include "ops/kinds/add.h"
#include "ops/kinds/copy.h"
#include "ops/kinds/matmul.h"
#include "ops/kinds/zero.h"
#include "program/builder.h"
#include "runtime/executor.h"
#include "runtime/gpu_memory.h"

namespace trimtab {
namespace {

enum Trial : std::uint8_t { Fill, Wide, Thin, Sum, Copy, Launches, kTrials };
constexpr int kLaunches = 200;
constexpr int kRounds = 4;
constexpr double kWarmingSeconds = 0.2;
constexpr double kSteadySeconds = 0.7;

/// A segment for each trial.
Program trials(const Target& target, DType dtype) {
  const int64_t side = target.device == Device::Cuda ? 8192 : 2048;
  const int64_t tokens = target.device == Device::Cuda ? 4096 : 256;
  Builder builder(target);
  builder.begin_segment(Phase::Load, "fill");
  const auto zeros = [&](DType of, int64_t rows, int64_t cols, Arena arena = Arena::Device) {
    const View flat = builder.add_buffer(
        {.name = "zeros", .dtype = of, .width = rows * cols, .scope = Scope::Run, .arena = arena});
    builder.emit<ops::Zero>({.out = flat});
    return flat.piece(0, rows, cols);
  };
  const View weight = zeros(dtype, side, side);
  const View in = zeros(dtype, tokens, side);
  const View out = zeros(dtype, tokens, side);
  const View term = zeros(DType::F32, 1, side * side / 4);
  const View total = zeros(DType::F32, 1, term.cols);
  const View offloaded = zeros(DType::F32, 1, term.cols, Arena::Host);

  for (const int64_t rows : {tokens, int64_t{8}}) {
    builder.begin_segment(Phase::Train, "matmul");
    builder.emit<ops::Matmul>(
        {.a = in.piece(0, rows, side), .b = weight, .out = out.piece(0, rows, side)},
        {.transpose_b = true});
  }
  builder.begin_segment(Phase::Train, "sum");
  builder.emit<ops::Add>({.in = term, .total = total});
  builder.begin_segment(Phase::Train, "copy");
  builder.emit<ops::Copy>({.in = offloaded, .out = term});
  builder.begin_segment(Phase::Train, "launches");
  for (int i = 0; i < kLaunches; ++i)
    builder.emit<ops::Add>({.in = term.piece(0, 1, 64), .total = total.piece(0, 1, 64)});
  return std::move(builder).finish();
}

/// How long this process's threads have been ready to run, but had no core.
double seconds_waited() {
  double seconds = 0;
  std::error_code unknown;
  for (const auto& thread : std::filesystem::directory_iterator("/proc/self/task", unknown)) {
    double running = 0;
    double waiting = 0;
    std::ifstream(thread.path() / "schedstat") >> running >> waiting;
    seconds += waiting / 1e9;
  }
  return seconds;
}

struct Timing {
  std::array<double, kTrials> seconds{};
  bool busy = false;
};

/// Other programs only ever slow a trial down, so beside them its best round counts. An idle CPU
/// goes on for a while, and its median counts: its speed varies from moment to moment.
Timing time_trials(const Program& program) {
  const MemoryPlan plan = plan_memory(program);
  Executor executor(program, plan, kernels_for(program.target), /*poison=*/false);
  std::array<std::vector<double>, kTrials> rounds;
  const auto run_round = [&] {
    for (std::size_t trial = 0; trial < kTrials; ++trial) {
      const Stopwatch watch;
      executor.run(trial, {}, {}, [](const Call&) {});
      rounds[trial].push_back(watch.seconds());
    }
  };
  const bool on_cpu = program.target.device == Device::Cpu;
  // New threads may share a core until the system has spread them out.
  for (const Stopwatch warming; on_cpu && warming.seconds() < kWarmingSeconds;) run_round();
  rounds = {};

  const Stopwatch watch;
  const double waited = seconds_waited();
  const auto is_busy = [&] {
    return seconds_waited() - waited > program.target.threads * watch.seconds() / 10;
  };
  for (int round = 0; round < kRounds; ++round) run_round();
  while (on_cpu && watch.seconds() < kSteadySeconds &&
         (watch.seconds() < kWarmingSeconds || !is_busy()))
    run_round();

  Timing timing{.busy = is_busy()};
  for (std::size_t trial = 0; trial < kTrials; ++trial) {
    std::ranges::sort(rounds[trial]);
    timing.seconds[trial] = rounds[trial][on_cpu && !timing.busy ? rounds[trial].size() / 2 : 0];
  }
  return timing;
}

}  // namespace

MeasuredRates measure_rates(const Target& target, DType dtype, Hardware assumed) {
  const Program program = trials(target, dtype);
  const auto [seconds, busy] = time_trials(program);
  const auto work = [&](Trial trial) { return work_of(program.segments[trial].ops[0], {}, 1); };
  if (target.device == Device::Cuda) gpu::release_cache();

  // Both matmuls pass over the same weight, so their difference is arithmetic alone.
  const double difference = std::max(seconds[Wide] - seconds[Thin], seconds[Wide] / 2);
  assumed.flops = (work(Wide).flops - work(Thin).flops) / difference;
  assumed.matmul_bytes =
      work(Thin).bytes /
      std::max(seconds[Thin] - work(Thin).flops / assumed.flops, seconds[Thin] / 2);
  assumed.memory_bytes = work(Sum).bytes / seconds[Sum];
  assumed.copy_bytes = work(Copy).bytes / 2 / seconds[Copy];
  assumed.launch_seconds = seconds[Launches] / kLaunches;
  if (target.device == Device::Cpu) assumed.host_bytes = assumed.memory_bytes;
  return {assumed, busy};
}

}  // namespace trimtab
