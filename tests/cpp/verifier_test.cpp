#include "program/verifier.h"

#include <doctest/doctest.h>

#include <algorithm>

#include "ops/table.h"
#include "program/builder.h"
#include "support.h"

namespace trimtab::test {
namespace {

std::vector<Op>::iterator first_of(std::vector<Op>& ops, OpKind kind) {
  const auto found = std::ranges::find(ops, kind, &Op::kind);
  REQUIRE(found != ops.end());
  return found;
}

TEST_CASE("the table is in the order of the op kinds") {
  for (std::size_t i = 0; i < kOpKinds; ++i) {
    CHECK(index_of(spec_of(static_cast<OpKind>(i)).kind) == i);
    CHECK(spec_of(static_cast<OpKind>(i)).operands.size() <= kMostOperands);
  }
}

TEST_CASE("the verifier rejects a real program with one thing broken") {
  Job job = compile_job(small_job(), {256, 2});
  std::vector<Op>& ops = job.program.segments[job.segments.micro_batch].ops;
  std::string expected;

  SUBCASE("a producer is missing") {
    ops.erase(first_of(ops, OpKind::SwiGlu));
    expected = "swiglu is read before it is written";
  }
  SUBCASE("a weight is never loaded") {
    std::vector<Op>& load = job.program.segments[job.segments.load].ops;
    load.erase(first_of(load, OpKind::Load));
    expected = "vectors.weights is read before it is written";
  }
  SUBCASE("the gradients are cleared in a segment that may be skipped") {
    std::vector<Op>& begin = job.program.segments[job.segments.begin].ops;
    ops.insert(ops.begin(), begin.back());
    begin.pop_back();
    expected = "gradient is read before it is written";
  }
  SUBCASE("a release comes before the last use") {
    const auto release = first_of(ops, OpKind::Release);
    std::iter_swap(release, release - 1);
    expected = "is used after its release";
  }
  SUBCASE("a buffer is released twice") {
    ops.push_back(ops.back());
    expected = "is used after its release";
  }
  SUBCASE("a release is missing") {
    ops.erase(first_of(ops, OpKind::Release));
    expected = "is not released in its segment";
  }
  SUBCASE("a weight is released") {
    ops.push_back({OpKind::Release, {whole(job.program, 0)}});
    expected = "outlives its segment";
  }
  SUBCASE("evaluation reads the training step's loss") {
    job.program.segments[job.segments.eval_reduce].ops[0].operands =
        first_of(job.program.segments[job.segments.reduce].ops, OpKind::Fetch)->operands;
    expected = "is used in two phases";
  }
  SUBCASE("a matmul's shapes disagree") {
    first_of(ops, OpKind::Matmul)->operands[4].cols -= 1;
    expected = "(matmul): b: expected F32[159, 96], got F32[160, 96]";
  }
  SUBCASE("an operand has another dtype") {
    first_of(ops, OpKind::RmsNorm)->operands[3].dtype = DType::BF16;
    expected = "rstd: expected F32";
  }
  SUBCASE("an operand is missing") {
    first_of(ops, OpKind::Rope)->operands[1] = {};
    expected = "table is missing";
  }
  SUBCASE("a view leaves its buffer") {
    first_of(ops, OpKind::Attention)->operands[2].offset += 1;
    expected = "is viewed outside its bounds";
  }
  SUBCASE("an output overlaps an input") {
    Op& op = *first_of(ops, OpKind::Attention);
    op.operands[4] = op.operands[0];
    expected = "out overlaps q";
  }
  SUBCASE("a weight is used where it was offloaded to") {
    std::ranges::find(job.program.buffers, "block1.weights", &Buffer::name)->arena = Arena::Host;
    expected = "is in another arena";
  }
  SUBCASE("scratch is too small") {
    View& logits = first_of(ops, OpKind::HeadLoss)->scratch[3];
    logits = logits.piece(0, 1, logits.cols - 1);
    expected = "scratch logits: expected";
  }
  SUBCASE("the phases are out of order") {
    std::swap(job.program.segments[job.segments.eval_reduce],
              job.program.segments[job.segments.save]);
    expected = "the phases are out of order";
  }
  check_rejected([&] { verify(job.program); }, expected);
}

TEST_CASE("removing any op that writes a whole new buffer is noticed") {
  const Job job = compile_job(small_job({"model.layers.1.mlp.up_proj", "lm_head"}), {256, 2});
  const std::vector<Op>& ops = job.program.segments[job.segments.micro_batch].ops;
  int tried = 0;
  for (std::size_t i = 0; i < ops.size(); ++i) {
    const Op& op = ops[i];
    if (op.kind != OpKind::Matmul || op.operands[3] == op.operands[4]) continue;
    Program broken = job.program;
    std::vector<Op>& broken_ops = broken.segments[job.segments.micro_batch].ops;
    broken_ops.erase(broken_ops.begin() + static_cast<std::ptrdiff_t>(i));
    check_rejected([&] { verify(broken); }, "is read before it is written");
    ++tried;
  }
  CHECK(tried > 20);
}

TEST_CASE("an op on another stream holds its buffers until it is awaited") {
  Builder builder({});
  builder.begin_segment(Phase::Load, "copy");
  const View from = builder.activation("from", DType::F32, {1}, 8);
  const View to =
      builder.add_buffer({.name = "to", .width = 8, .scope = Scope::Run, .arena = Arena::Host});
  builder.emit(OpKind::Zero, {from});
  builder.emit({.kind = OpKind::Copy, .operands = {from, to}, .stream = Stream::Copy});
  Program program = std::move(builder).finish();
  std::vector<Op>& ops = program.segments[0].ops;
  verify(program);
  REQUIRE(ops.size() == 4);
  REQUIRE(ops[3].kind == OpKind::Release);

  std::string expected = "is touched while ticket 1 is in flight";
  SUBCASE("released in flight") { std::swap(ops[2], ops[3]); }
  SUBCASE("source overwritten in flight") { ops.insert(ops.begin() + 2, {OpKind::Zero, {from}}); }
  SUBCASE("result read in flight") { ops.insert(ops.begin() + 2, {OpKind::Copy, {to, from}}); }
  SUBCASE("never awaited") {
    ops.resize(2, ops[0]);
    expected = "is never awaited";
  }
  SUBCASE("awaited twice") {
    ops.push_back(ops[2]);
    expected = "is not in flight";
  }
  check_rejected([&] { verify(program); }, expected);
}

}  // namespace
}  // namespace trimtab::test
