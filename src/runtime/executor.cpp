#include "runtime/executor.h"

#include <algorithm>

#include "core/stopwatch.h"
#include "core/text.h"
#include "runtime/own_cut.h"
#include "trimtab/error.h"

namespace trimtab {
namespace {

std::size_t most_ops(const Program& program, Stream stream) {
  std::ptrdiff_t most = 0;
  for (const Segment& segment : program.segments)
    most = std::max(most, std::ranges::count(segment.ops, stream, &Op::stream));
  return static_cast<std::size_t>(most);
}

Seat checked(Seat seat, const Program& program) {
  for (const Axis axis : {Axis::World, Axis::Data, Axis::Tensor, Axis::KeyValue}) {
    const int planned = program.ranks_along(axis);
    const int ranks = seat.along(axis) == nullptr ? 1 : seat.along(axis)->ranks();
    if (ranks != planned)
      throw InputError(cat("the job is planned for ", planned, " ranks, but runs on ", ranks));
  }
  return seat;
}

}  // namespace

Executor::Executor(const Program& program, const MemoryPlan& plan, const KernelSet& kernels,
                   bool poison, const Seat& seat)
    : program_(program),
      kernels_(kernels),
      host_kernels_(cpu_kernel_sets().front()),
      poison_(poison),
      seat_(checked(seat, program)),
      arenas_(program, plan, seat.rank(), seat.files),
      communication_([this](const Op& op) { execute(op); },
                     most_ops(program, Stream::Communication)),
      copies_([this](const Op& op) { execute(op); }, most_ops(program, Stream::Copy)) {}

void Executor::run(std::size_t segment, const Sizes& sizes, const StepScalars& scalars,
                   HostOps host) {
  communication_.drain();
  copies_.drain();
  sizes_ = sizes;
  scalars_ = scalars;
  const Phase phase = program_.segments[segment].phase;
  if (poison_ && (segment == 0 || program_.segments[segment - 1].phase != phase))
    poison_dead_buffers(phase);

  for (const Op& op : program_.segments[segment].ops) {
    if (op.stream != Stream::Compute) {
      (op.stream == Stream::Copy ? copies_ : communication_).issue(op);
    } else if (op.kind == OpKind::Await || spec_of(op.kind).runner == Runner::Ranks) {
      wait(op);
    } else if (op.kind == OpKind::Release) {
      if (poison_) arenas_.poison(op.operands[0].buffer);
    } else if (spec_of(op.kind).runner == Runner::Host) {
      host(bind(op));
    } else {
      execute(op);
    }
  }
}

/// When a phase starts, only the run's buffers hold values, and before the load not even they.
void Executor::poison_dead_buffers(Phase phase) const {
  for (BufferId id = 0; index_of(id) < program_.buffers.size(); ++id) {
    if (phase == Phase::Load || program_.buffer(id).scope != Scope::Run) arenas_.poison(id);
  }
}

void Executor::wait(const Op& op) {
  const Stopwatch watch;
  if (op.kind != OpKind::Await) {
    communicate(bind(op));
  } else {
    communication_.await(op.ticket);
    copies_.await(op.ticket);
  }
  waiting_seconds_ += watch.seconds();
}

Call Executor::bind(const Op& op) const {
  Call call{op, scalars_, program_.target.threads};
  for (std::size_t i = 0; i < op.operands.size(); ++i)
    call.matrices[i] = arenas_.bind(op.operands[i], sizes_);
  for (std::size_t i = 0; i < op.scratch.size(); ++i)
    call.scratch[i] = {arenas_.bind(op.scratch[i], sizes_).row<float>(0), op.scratch[i].span()};
  return call;
}

void Executor::execute(const Op& op) const {
  const Runner runner = spec_of(op.kind).runner;
  if (runner == Runner::Arenas) {
    arenas_.copy(op.operands[0], op.operands[1], sizes_);
  } else if (runner == Runner::Ranks) {
    communicate(bind(op));
  } else {
    compute(op);
  }
}

void Executor::compute(const Op& op) const {
  const int index = program_.mesh.tensor_index(seat_.rank());
  if (index % op.copies != 0) return;
  const KernelSet& set = program_.medium(op.operands[0]) == Arena::Host ? host_kernels_ : kernels_;
  if (op.cut == 0) {
    set[op.kind](bind(op));
  } else {
    run_on_cut(set[op.kind], bind(op), Cut::of(op.cut, program_.mesh.tensor_ranks, index));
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
