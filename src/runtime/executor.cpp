#include "runtime/executor.h"

#include <omp.h>

#include <algorithm>
#include <optional>
#include <utility>

#include "core/text.h"
#include "kernels/card.h"
#include "runtime/library_errors.h"
#include "runtime/own_cut.h"
#include "trimtab/error.h"

namespace trimtab {
namespace {

/// Tickets count from 1, and each names the event of its op's end.
constexpr int kComputeSoFar = 0;

Seat checked(Seat seat, const Program& program) {
  for (const Axis axis : {Axis::World, Axis::Data, Axis::Tensor, Axis::KeyValue}) {
    const int planned = program.ranks_along(axis);
    const int ranks = seat.along(axis) == nullptr ? 1 : seat.along(axis)->ranks();
    if (ranks != planned)
      throw InputError(cat("the job is planned for ", planned, " ranks, but runs on ", ranks));
  }
  return seat;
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

Executor::Executor(const Program& program, const MemoryPlan& plan, const KernelSet& kernels,
                   bool poison, const Seat& seat)
    : program_(program),
      kernels_(kernels),
      host_kernels_(cpu_kernel_sets().front()),
      poison_(poison),
      seat_(checked(seat, program)),
      arenas_(program, plan, seat.rank(), seat.files) {
  Streams::Runner runner = [this](const Op& op, void* stream) { execute(op, stream); };
  if (seat.make_streams) {
    streams_ = seat.make_streams(std::move(runner));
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
      if (op.kind != OpKind::Release || poison_) issue(op, host);
    }
    synchronize();
  } catch (const OutOfMemory&) {
    throw;
  } catch (const std::exception& error) {
    refuse_full_card(error.what());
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
  const Runner runner = spec_of(op.kind).runner;
  if (op.stream != Stream::Compute) {
    streams_->record(Stream::Compute, kComputeSoFar);
    streams_->wait(op.stream, kComputeSoFar);
    streams_->launch(op, on_host);
    streams_->record(op.stream, op.ticket);
    return;
  }
  // On this thread, unlike one of the driver's, work has all the cores and may talk to other ranks.
  const bool here = on_host && runner != Runner::Executor;
  const bool waits = op.kind == OpKind::Await || runner == Runner::Ranks;
  if (here) synchronize();
  if (waits) streams_->mark_waiting();
  if (op.kind == OpKind::Await) {
    timed(op, /*on_host=*/false, [&] { streams_->wait(Stream::Compute, op.ticket); });
  } else if (runner == Runner::Host) {
    timed(op, on_host, [&] { host(bind(op)); });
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

Call Executor::bind(const Op& op, void* stream) const {
  Call call{.op = op, .scalars = scalars_, .threads = program_.target.threads, .stream = stream};
  for (std::size_t i = 0; i < op.operands.size(); ++i)
    call.matrices[i] = arenas_.bind(op.operands[i], sizes_);
  for (std::size_t i = 0; i < op.scratch.size(); ++i) {
    const Matrix part = arenas_.bind(op.scratch[i], sizes_);
    call.scratch[i] = {part.row<float>(0), op.scratch[i].span(), part.device};
  }
  return call;
}

void Executor::execute(const Op& op, void* stream) const {
  const Runner runner = spec_of(op.kind).runner;
  if (op.kind == OpKind::Release) {
    arenas_.poison(op.operands[0].buffer, stream);
    return;
  }
  timed(op, program_.runs_on_host(op), [&] {
    if (runner == Runner::Arenas) {
      arenas_.copy(op.operands[0], op.operands[1], sizes_, stream);
    } else if (runner == Runner::Ranks) {
      communicate(bind(op, stream));
    } else {
      compute(bind(op, stream));
    }
  });
}

void Executor::compute(const Call& call) const {
  const Op& op = call.op;
  const int index = program_.mesh.tensor_index(seat_.rank());
  if (index % op.copies != 0) return;
  const Kernel kernel = (program_.runs_on_host(op) ? host_kernels_ : kernels_)[op.kind];
  // Beside a GPU the cores are idle, but for the one that drives it. On a CPU they are compute's.
  std::optional<Threads> threads;
  if (op.stream != Stream::Compute && !program_.target.host_reaches_device())
    threads.emplace(std::max(1, program_.target.threads - 1));
  if (op.cut == 0) {
    kernel(call);
  } else {
    run_on_cut(kernel, call, Cut::of(op.cut, program_.mesh.tensor_ranks, index));
  }
}

void Executor::communicate(const Call& call) const {
  const Communicator& ranks = *seat_.along(axis_of(call.op));
  const auto [first, second] = call.operands<2>();
  switch (call.op.kind) {
    case OpKind::AllGather:
    case OpKind::GatherTokens:
      ranks.all_gather(first, second);
      break;
    case OpKind::ReduceScatter:
    case OpKind::ScatterTokens:
      ranks.reduce_scatter(first, second, call.scratch[0]);
      break;
    case OpKind::AllReduce:
      ranks.all_reduce(first);
      break;
    default:
      ranks.barrier();
  }
}

}  // namespace trimtab
