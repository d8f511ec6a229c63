#include "runtime/executor.h"

#include <omp.h>

#include <algorithm>
#include <optional>
#include <utility>

#include "core/text.h"
#include "kernels/gpu.h"
#include "ops/kinds/collectives.h"
#include "ops/kinds/control.h"
#include "ops/kinds/copy.h"
#include "runtime/library_errors.h"
#include "trimtab/error.h"

namespace trimtab {
namespace {

/// Tickets count from 1, and each names the event of its op's end.
constexpr int kComputeSoFar = 0;

RankResources checked(RankResources resources, const Program& program) {
  for (const Axis axis :
       {Axis::World, Axis::Data, Axis::Tensor, Axis::KeyValue, Axis::Expert, Axis::Context}) {
    const int planned = program.mesh.size(axis);
    const int ranks = resources.along(axis) == nullptr ? 1 : resources.along(axis)->ranks();
    if (ranks != planned)
      throw InputError(cat("the job is planned for ", planned, " ranks, but runs on ", ranks));
  }
  return resources;
}

/// While it lives, the calling thread's kernels run on that many threads.
class Threads {
 public:
  explicit Threads(int count) { omp_set_num_threads(count); }
  Threads(const Threads&) = delete;
  Threads& operator=(const Threads&) = delete;
  ~Threads() { omp_set_num_threads(before_); }

 private:
  int before_ = omp_get_max_threads();
};

}  // namespace

Executor::Executor(const Program& program, const MemoryPlan& plan, KernelSet kernels, bool poison,
                   const RankResources& resources)
    : program_(program),
      kernels_(std::move(kernels)),
      host_kernels_(cpu_kernel_sets().front()),
      poison_(poison),
      resources_(checked(resources, program)),
      arenas_(program, plan, resources.rank(), resources.files) {
  Streams::Runner runner = [this](const Op& op, void* stream) { execute(op, stream); };
  if (resources.make_streams) {
    streams_ = resources.make_streams(std::move(runner));
  } else if (program.target.device == Device::Cuda) {
    streams_ = cuda_streams(std::move(runner));
  } else {
    streams_ = thread_streams(program, std::move(runner));
  }
}

void Executor::run(std::size_t segment, const Sizes& sizes, const StepScalars& scalars,
                   HostOps host, Profile* profile) {
  profile_ = profile;
  sizes_ = sizes;
  scalars_ = scalars;
  const Phase phase = program_.segments[segment].phase;
  if (poison_ && (segment == 0 || program_.segments[segment - 1].phase != phase))
    poison_dead_buffers(phase);
  try {
    for (const Op& op : program_.segments[segment].ops) {
      if (op.is<ops::Release>() ? poison_ : !op.is<ops::Reserve>()) issue(op, host);
    }
    synchronize();
  } catch (const OutOfMemory&) {
    throw;
  } catch (const std::exception& error) {
    refuse_full_gpu(error.what());
    throw;
  }
}

/// When a phase starts, only the run's buffers hold values, and before the load not even they.
void Executor::poison_dead_buffers(Phase phase) {
  void* stream = program_.target.device == Device::Cuda ? current_cuda_stream() : nullptr;
  for (BufferId id = 0; index_of(id) < program_.buffers.size(); ++id) {
    if (phase == Phase::Load || program_.buffer(id).scope != Scope::Run) arenas_.poison(id, stream);
  }
  idle_ = false;
}

template <class Body>
void Executor::timed(const Op& op, bool on_host, const Body& body) const {
  if (profile_ == nullptr) {
    body();
  } else {
    profile_->time(op, !on_host && program_.target.device == Device::Cuda, body);
  }
}

void Executor::issue(const Op& op, HostOps host) {
  const bool on_host = program_.runs_on_host(op);
  const Runner runner = op.spec->runner;
  if (op.stream != Stream::Compute) {
    streams_->record(Stream::Compute, kComputeSoFar);
    streams_->wait(op.stream, kComputeSoFar);
    streams_->launch(op, on_host);
    streams_->record(op.stream, op.ticket);
    return;
  }
  // On this thread, unlike one of the driver's, work has all the cores and may talk to other ranks.
  const bool here = on_host && runner != Runner::Executor;
  const bool waits = op.is<ops::Await>() || runner == Runner::Ranks;
  if (here) synchronize();
  if (waits) streams_->mark_waiting();
  if (op.is<ops::Await>()) {
    timed(op, /*on_host=*/false, [&] { streams_->wait(Stream::Compute, op.ticket); });
  } else if (runner == Runner::Host) {
    timed(op, on_host, [&] { host(call_of(op)); });
  } else if (here) {
    execute(op, nullptr);
  } else {
    streams_->launch(op, on_host);
  }
  if (waits) streams_->mark_waiting();
  if (waits || !here) idle_ = false;
}

void Executor::synchronize() {
  if (!std::exchange(idle_, true)) streams_->synchronize();
}

Call Executor::call_of(const Op& op, void* stream) const {
  return {op, *this, scalars_, program_.target.threads, stream};
}

void Executor::execute(const Op& op, void* stream) const {
  const Runner runner = op.spec->runner;
  if (op.is<ops::Release>()) {
    arenas_.poison(op.as<ops::Release>().buffer.buffer, stream);
    return;
  }
  timed(op, program_.runs_on_host(op), [&] {
    if (runner == Runner::Arenas) {
      const auto copy = op.as<ops::Copy>();
      arenas_.copy(copy.in, copy.out, sizes_, stream);
    } else if (runner == Runner::Ranks) {
      communicate(call_of(op, stream));
    } else {
      compute(call_of(op, stream));
    }
  });
}

void Executor::compute(Call call) const {
  const Op& op = call.op;
  const int index = program_.mesh.index(Axis::Tensor, resources_.rank());
  if (index % op.copies != 0) return;
  // Beside a GPU the cores are idle, but for the one that drives it. On a CPU they are compute's.
  std::optional<Threads> threads;
  if (op.stream != Stream::Compute && !program_.host_reaches_device())
    threads.emplace(std::max(1, program_.target.threads - 1));
  if (op.cut != 0) {
    const int parts =
        axis_of(op) == Axis::Expert ? program_.mesh.expert_parts() : program_.mesh.tensor_ranks;
    call.cut = Cut::of(op.cut, parts, resources_.rank() % parts);
  }
  (program_.runs_on_host(op) ? host_kernels_ : kernels_).run(call);
}

void Executor::communicate(const Call& call) const {
  const Op& op = call.op;
  const Communicator& ranks = *resources_.along(axis_of(op));
  if (op.is<ops::AllGather>()) {
    const auto gather = call.as<ops::AllGather>();
    ranks.all_gather(gather.part, gather.whole);
  } else if (op.is<ops::GatherTokens>()) {
    const auto gather = call.as<ops::GatherTokens>();
    ranks.all_gather(gather.share, gather.whole);
  } else if (op.is<ops::ReduceScatter>()) {
    const auto scatter = call.as<ops::ReduceScatter>();
    ranks.reduce_scatter(scatter.whole, scatter.part, scatter.scratch.received);
  } else if (op.is<ops::ScatterTokens>()) {
    const auto scatter = call.as<ops::ScatterTokens>();
    ranks.reduce_scatter(scatter.whole, scatter.share, scatter.scratch.received);
  } else if (op.is<ops::GatherTiles>()) {
    const auto gather = call.as<ops::GatherTiles>();
    ranks.all_gather(gather.share, gather.whole);
  } else if (op.is<ops::ScatterTiles>()) {
    const auto scatter = call.as<ops::ScatterTiles>();
    ranks.reduce_scatter(scatter.whole, scatter.share, scatter.scratch.received);
  } else if (op.is<ops::AllReduce>()) {
    ranks.all_reduce(call.as<ops::AllReduce>().sum);
  } else {
    op.require_kind(ops::Barrier::kName);
    ranks.barrier();
  }
}

}  // namespace trimtab
