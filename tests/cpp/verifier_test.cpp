#include "program/verifier.h"

#include <doctest/doctest.h>

#include <algorithm>

#include "ops/kinds/activation.h"
#include "ops/kinds/add.h"
#include "ops/kinds/attention.h"
#include "ops/kinds/collectives.h"
#include "ops/kinds/control.h"
#include "ops/kinds/copy.h"
#include "ops/kinds/head.h"
#include "ops/kinds/host.h"
#include "ops/kinds/matmul.h"
#include "ops/kinds/norm.h"
#include "ops/kinds/rope.h"
#include "ops/kinds/zero.h"
#include "ops/op.h"
#include "program/builder.h"
#include "support.h"

namespace trimtab::test {
namespace {

template <class Kind>
std::vector<Op>::iterator first_of(std::vector<Op>& ops) {
  const auto found = std::ranges::find_if(ops, is<Kind>);
  REQUIRE(found != ops.end());
  return found;
}

TEST_CASE("an op is read by the names that it was made with, and only as its own kind") {
  const Op op = make_op<ops::Matmul>({.a = {1}, .b = {2}, .out = {3}}, {.alpha = 2});
  const auto matmul = op.as<ops::Matmul>();
  CHECK(matmul.b.buffer == 2);
  CHECK(matmul.out.buffer == 3);
  CHECK(!matmul.bias);
  CHECK(matmul.attrs.alpha == 2);
  check_rejected([&] { static_cast<void>(op.as<ops::Rope>()); }, "expected rope, got matmul");
}

TEST_CASE("the verifier rejects a real program with one thing broken") {
  Job job = compile_job(small_job(), {256, 2});
  std::vector<Op>& ops = job.program.segments[job.segments.micro_batch].ops;
  std::string expected;

  SUBCASE("a producer is missing") {
    ops.erase(first_of<ops::Activate>(ops));
    expected = "activated is read before it is written";
  }
  SUBCASE("a weight is never loaded") {
    std::vector<Op>& load = job.program.segments[job.segments.load].ops;
    load.erase(first_of<ops::Load>(load));
    expected = "vectors.weights is read before it is written";
  }
  SUBCASE("the gradients are cleared in a segment that may be skipped") {
    std::vector<Op>& begin = job.program.segments[job.segments.begin].ops;
    ops.insert(ops.begin(), begin.back());
    begin.pop_back();
    expected = "gradient is read before it is written";
  }
  SUBCASE("a release comes before the last use") {
    const auto release = first_of<ops::Release>(ops);
    std::iter_swap(release, release - 1);
    expected = "is used after its release";
  }
  SUBCASE("a buffer is released twice") {
    ops.push_back(ops.back());
    expected = "is used after its release";
  }
  SUBCASE("a release is missing") {
    ops.erase(first_of<ops::Release>(ops));
    expected = "is not released in its segment";
  }
  SUBCASE("a weight is released") {
    ops.push_back(make_op<ops::Release>({.buffer = whole(job.program, 0)}));
    expected = "outlives its segment";
  }
  SUBCASE("evaluation reads the training step's loss") {
    job.program.segments[job.segments.eval_reduce].ops[0].operands =
        first_of<ops::Fetch>(job.program.segments[job.segments.reduce].ops)->operands;
    expected = "is used in two phases";
  }
  SUBCASE("a matmul's shapes disagree") {
    operand(*first_of<ops::Matmul>(ops), "out").cols -= 1;
    expected = "(matmul): b: expected F32[159, 96], got F32[160, 96]";
  }
  SUBCASE("an operand has another dtype") {
    operand(*first_of<ops::RmsNorm>(ops), "rstd").dtype = DType::BF16;
    expected = "rstd: expected F32";
  }
  SUBCASE("heads do not divide the channels") {
    first_of<ops::Rope>(ops)->attrs = RopeAttrs{.head_dim = 1000};
    expected = "head_dim = 1000, table.cols = ";
  }
  SUBCASE("an op that knows no cut is given one") {
    first_of<ops::Rope>(ops)->cut = 8;
    expected = "cannot work on a rank's cut";
  }
  SUBCASE("an operand is missing") {
    operand(*first_of<ops::Rope>(ops), "table") = {};
    expected = "table is missing";
  }
  SUBCASE("a view leaves its buffer") {
    operand(*first_of<ops::Attention>(ops), "v").offset += 1;
    expected = "is viewed outside its bounds";
  }
  SUBCASE("an output overlaps an input") {
    Op& op = *first_of<ops::Attention>(ops);
    operand(op, "out") = operand(op, "q");
    expected = "out overlaps q";
  }
  SUBCASE("a weight is used where it was offloaded to") {
    std::ranges::find(job.program.buffers, "block1.weights", &Buffer::name)->arena = Arena::Host;
    expected = "is in another arena";
  }
  SUBCASE("scratch is too small") {
    Op& op = *first_of<ops::HeadLoss>(ops);
    auto parts = from_list<PartsOf<ops::HeadLoss, View>>(op.scratch);
    parts.logits = parts.logits.piece(0, 1, parts.logits.cols - 1);
    op.scratch = to_list(parts);
    expected = "scratch logits: expected";
  }
  SUBCASE("the phases are out of order") {
    std::swap(job.program.segments[job.segments.eval_reduce],
              job.program.segments[job.segments.save]);
    expected = "the phases are out of order";
  }
  check_rejected([&] { verify(job.program); }, expected);
}

TEST_CASE("the verifier rejects the tiles of a context group with one thing broken") {
  JobSettings settings = small_job();
  settings.distribution.mesh = {.ranks = 3, .ranks_per_node = 3, .context_ranks = 3};
  settings.longest_row = 200;
  Job job = compile_job(settings, {16, 0});
  const TileSegments::Layer& layer = job.segments.tiles.layers[1];
  std::vector<Op>& forward = job.program.segments[layer.forward].ops;
  std::vector<Op>& backward = job.program.segments[layer.backward].ops;
  std::string expected;

  SUBCASE("a table has no place") {
    std::erase_if(job.program.segments[job.segments.begin].ops, is<ops::Reserve>);
    expected = "is read before it is written";
  }
  SUBCASE("a tile sees more keys than the table has") {
    for (const char* name : {"k", "v"})
      operand(*first_of<ops::Attention>(forward), name).rows.capacity += 1;
    expected = "is viewed with other rows";
  }
  SUBCASE("a round is not a tile for each rank") {
    operand(*first_of<ops::GatherTiles>(forward), "whole").rows.capacity -= 16;
    expected = "gather_tiles";
  }
  SUBCASE("the gradients of a round are summed into another dtype") {
    operand(*first_of<ops::ScatterTiles>(backward), "share").dtype = DType::BF16;
    expected = "share: expected F32";
  }
  SUBCASE("the keys' gradients are added to other rows") {
    operand(*first_of<ops::Accumulate>(backward), "total").rows.symbol = Symbol::Stored;
    expected = "total: expected F32[keys<=";
  }
  check_rejected([&] { verify(job.program); }, expected);
}

TEST_CASE("removing any op that writes a whole new buffer is noticed") {
  const Job job = compile_job(small_job({"model.layers.1.mlp.up_proj", "lm_head"}), {256, 2});
  const std::vector<Op>& ops = job.program.segments[job.segments.micro_batch].ops;
  int tried = 0;
  for (std::size_t i = 0; i < ops.size(); ++i) {
    const Op& op = ops[i];
    if (!op.is<ops::Matmul>() || op.as<ops::Matmul>().addend == op.as<ops::Matmul>().out) continue;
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
  builder.emit<ops::Zero>({.out = from});
  builder.emit<ops::Copy>({.in = from, .out = to}, {}, {.stream = Stream::Copy});
  Program program = std::move(builder).finish();
  std::vector<Op>& ops = program.segments[0].ops;
  verify(program);
  REQUIRE(ops.size() == 4);
  REQUIRE(ops[3].is<ops::Release>());

  std::string expected = "is touched while ticket 1 is in flight";
  SUBCASE("released in flight") { std::swap(ops[2], ops[3]); }
  SUBCASE("source overwritten in flight") {
    ops.insert(ops.begin() + 2, make_op<ops::Zero>({.out = from}));
  }
  SUBCASE("result read in flight") {
    ops.insert(ops.begin() + 2, make_op<ops::Copy>({.in = to, .out = from}));
  }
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
