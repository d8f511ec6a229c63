#include "runtime/executor.h"

#include <algorithm>

#include "core/stopwatch.h"
#include "core/text.h"
#include "trimtab/error.h"

namespace trimtab {
namespace {

std::size_t most_ops(const Program& program, Stream stream) {
  std::ptrdiff_t most = 0;
  for (const Segment& segment : program.segments)
    most = std::max(most, std::ranges::count(segment.ops, stream, &Op::stream));
  return static_cast<std::size_t>(most);
}

const Communicator* checked(const Communicator* communicator, const Mesh& mesh) {
  const int ranks = communicator == nullptr ? 1 : communicator->ranks();
  if (ranks != mesh.ranks)
    throw InputError(cat("the job is planned for ", mesh.ranks, " ranks, but runs on ", ranks));
  return communicator;
}

}  // namespace

Executor::Executor(const Program& program, const MemoryPlan& plan, const KernelSet& kernels,
                   bool poison, const Seat& seat)
    : program_(program),
      kernels_(kernels),
      host_kernels_(cpu_kernel_sets().front()),
      poison_(poison),
      communicator_(checked(seat.communicator, program.mesh)),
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
    } else if (op.kind == OpKind::Await || op.kind == OpKind::Barrier) {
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
  if (op.kind == OpKind::Barrier) {
    communicator_->barrier();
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
    (program_.medium(op.operands[0]) == Arena::Host ? host_kernels_ : kernels_)[op.kind](bind(op));
  }
}

void Executor::communicate(const Call& call) const {
  if (call.op.kind == OpKind::AllGather) {
    communicator_->all_gather(call.matrices[1]);
  } else if (call.op.kind == OpKind::ReduceScatter) {
    communicator_->reduce_scatter(call.matrices[0], call.scratch[0]);
  } else {
    communicator_->all_reduce(call.matrices[0]);
  }
}

}  // namespace trimtab
