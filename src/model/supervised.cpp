#include "model/supervised.h"

#include "ops/kinds/rows.h"
#include "ops/kinds/zero.h"

namespace trimtab {

View supervised_rows(Pass& pass, const View& x) {
  return with_rows_of(pass, x, pass.inputs.supervised_index);
}

View with_rows_of(Pass& pass, const View& x, const View& like) {
  if (!like || is_supervised(x) == is_supervised(like)) return x;
  const View index = pass.inputs.supervised_index;
  const std::string name = pass.builder.program().buffer(x.buffer).name;
  const View out = pass.builder.activation(name + (is_supervised(x) ? ".spread" : ".supervised"),
                                           x.dtype, like.rows, x.cols);
  if (is_supervised(x)) {
    pass.builder.emit<ops::Zero>({.out = out});
    pass.builder.emit<ops::ScatterAddRows>({.table = out, .index = index, .in = x});
  } else {
    pass.builder.emit<ops::GatherRows>({.table = x, .index = index, .out = out});
  }
  return out;
}

}  // namespace trimtab
