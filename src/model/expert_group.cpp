#include "model/expert_group.h"

#include "ops/kinds/collectives.h"
#include "ops/kinds/experts.h"

namespace trimtab {
namespace {

std::string name_of(const Pass& pass, const View& x) {
  return pass.builder.program().buffer(x.buffer).name;
}

}  // namespace

View gather_for_experts(Pass& pass, const View& x) {
  const int ranks = pass.model.partition.expert_ranks;
  if (ranks == 1) return x;
  const int64_t rows = x.rows.capacity;
  const View whole = pass.room(name_of(pass, x) + ".of_group", x.dtype, {1}, ranks * rows * x.cols);
  const View own = whole.share(ranks, Axis::Expert);
  pass.builder.emit<ops::ResizeRows>({.in = x, .out = own.piece(0, rows, x.cols)});
  pass.builder.communicate<ops::AllGather>({.part = own, .whole = whole});
  return whole.piece(0, ranks * rows, x.cols);
}

View sum_from_experts(Pass& pass, const View& term) {
  const int ranks = pass.model.partition.expert_ranks;
  if (ranks == 1) return term;
  const View whole = term.piece(0, 1, term.span());
  const View own = whole.share(ranks, Axis::Expert);
  pass.builder.communicate<ops::ReduceScatter>({.whole = whole, .part = own});
  const View sum =
      pass.room(name_of(pass, term) + ".own", term.dtype, pass.inputs.ids.rows, term.cols);
  pass.builder.emit<ops::ResizeRows>({.in = own.piece(0, sum.rows.capacity, sum.cols), .out = sum});
  return sum;
}

}  // namespace trimtab
