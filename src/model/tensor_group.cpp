#include "model/tensor_group.h"

#include "ops/kinds/collectives.h"

namespace trimtab {
namespace {

View with_rows(Pass& pass, const View& like, const char* suffix, Extent rows) {
  const std::string name = pass.builder.program().buffer(like.buffer).name + suffix;
  return pass.builder.activation(name, like.dtype, rows, like.cols);
}

}  // namespace

View gather_tokens(Pass& pass, const View& x) {
  if (!pass.model.partition.sequence_parallel) return x;
  const View whole = with_rows(pass, x, ".gathered", pass.inputs.ids.rows);
  pass.builder.communicate<ops::GatherTokens>({.share = x, .whole = whole});
  return whole;
}

View sum_tokens(Pass& pass, const View& term) {
  const Partition& partition = pass.model.partition;
  if (!partition.sequence_parallel) {
    pass.builder.all_reduce(term, Axis::Tensor);
    return term;
  }
  const View share = with_rows(pass, term, ".share",
                               {term.rows.capacity / partition.tensor_ranks, Symbol::TokenShare});
  pass.builder.communicate<ops::ScatterTokens>({.whole = term, .share = share});
  return share;
}

}  // namespace trimtab
