#include "model/tensor_group.h"

#include "ops/kinds/collectives.h"
#include "ops/kinds/convert.h"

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

View own_columns(const Pass& pass, View whole) {
  const int ranks = pass.model.partition.tensor_ranks;
  if (ranks == 1) return whole;
  whole.part_stride = whole.cols /= ranks;
  whole.parts = ranks;
  whole.axis = Axis::Tensor;
  return whole;
}

View among_zeros(Pass& pass, const View& own) {
  const int ranks = pass.model.partition.tensor_ranks;
  if (ranks == 1) return own;
  const View whole = pass.filled(pass.beside(own.columns(0, own.cols * ranks), ".whole"));
  pass.builder.emit<ops::Convert>({.in = own, .out = own_columns(pass, whole)});
  return whole;
}

}  // namespace trimtab
