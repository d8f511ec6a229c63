#include "runtime/executor.h"

#include <cstring>

#include "core/text.h"
#include "trimtab/error.h"

namespace trimtab {
namespace {

int64_t present(Extent extent, const Sizes& sizes) {
  const int64_t values[] = {extent.capacity, sizes.tokens, sizes.supervised, sizes.rows};
  const int64_t value = values[index_of(extent.symbol)];
  if (value > extent.capacity) {
    throw InvalidProgram(
        cat("a micro-batch of ", value, " exceeds the planned capacity of ", extent.capacity));
  }
  return value;
}

}  // namespace

Executor::Executor(const Program& program, const MemoryPlan& plan, const KernelSet& kernels,
                   bool poison)
    : program_(program),
      plan_(plan),
      kernels_(kernels),
      poison_(poison),
      device_(plan.arena_bytes(Arena::Device)),
      host_(plan.arena_bytes(Arena::Host)) {
  if (plan.arena_bytes(Arena::Disk) > 0) throw InvalidProgram("the executor has no disk arena");
}

Matrix Executor::bind(const View& view, const Sizes& sizes) const {
  if (!view) return {};
  const ArenaMemory& arena = program_.buffer(view.buffer).arena == Arena::Device ? device_ : host_;
  std::byte* data =
      arena.data() + plan_.offsets[index_of(view.buffer)] + view.offset * size_of(view.dtype);
  return {data, view.dtype, present(view.rows, sizes), view.cols, view.stride};
}

void Executor::poison(BufferId buffer) const {
  std::memset(bind(whole(program_, buffer), {}).data, 0xFF,
              static_cast<std::size_t>(program_.buffer(buffer).bytes()));
}

void Executor::run(std::size_t segment, const Sizes& sizes, const StepScalars& scalars,
                   HostOps host) {
  const Phase phase = program_.segments[segment].phase;
  if (poison_ && (segment == 0 || program_.segments[segment - 1].phase != phase)) {
    // When a phase starts, only the run's buffers hold values, and before the load not even they.
    for (BufferId id = 0; index_of(id) < program_.buffers.size(); ++id) {
      const bool dead = phase == Phase::Load || program_.buffer(id).scope != Scope::Run;
      if (dead && plan_.offsets[index_of(id)] != kUnplaced) poison(id);
    }
  }
  // Program order is a legal order for every stream, so an await has nothing to wait for.
  for (const Op& op : program_.segments[segment].ops) {
    const Runner runner = spec_of(op.kind).runner;
    if (runner == Runner::Executor) {
      if (poison_ && op.kind == OpKind::Release) poison(op.operands[0].buffer);
      continue;
    }
    Call call{op, scalars, program_.target.threads};
    for (std::size_t i = 0; i < op.operands.size(); ++i)
      call.matrices[i] = bind(op.operands[i], sizes);
    for (std::size_t i = 0; i < op.scratch.size(); ++i) {
      call.scratch[i] = {bind(op.scratch[i], sizes).row<float>(0), op.scratch[i].span()};
    }
    if (runner == Runner::Host) {
      host(call);
    } else {
      kernels_[op.kind](call);
    }
  }
}

}  // namespace trimtab
