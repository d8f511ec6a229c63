#include "model/sequences.h"

#include "ops/kinds/rows.h"

namespace trimtab {
namespace {

View with_rows(Pass& pass, const View& x, const View& like, const char* suffix) {
  const std::string name = pass.builder.program().buffer(x.buffer).name + suffix;
  return pass.builder.activation(name, x.dtype, like.rows, x.cols);
}

View picked(Pass& pass, const View& x, const View& index, const char* suffix) {
  if (!index) return x;
  const View out = with_rows(pass, x, index, suffix);
  pass.builder.emit<ops::GatherRows>({.table = x, .index = index, .out = out});
  return out;
}

}  // namespace

View by_sequence(Pass& pass, const View& x) {
  return picked(pass, x, pass.inputs.sources, ".by_sequence");
}

View room_by_sequence(Pass& pass, const View& dx) {
  return pass.inputs.sources ? with_rows(pass, dx, pass.inputs.sources, ".by_sequence") : dx;
}

void sum_copies(Pass& pass, const View& of_sequences, const View& dx) {
  if (!pass.inputs.sources) return;
  pass.builder.emit<ops::ScatterAddRows>(
      {.table = pass.filled(dx), .index = pass.inputs.sources, .in = of_sequences});
}

View by_token(Pass& pass, const View& x) {
  return picked(pass, x, pass.inputs.places, ".by_token");
}

View by_token_backward(Pass& pass, const View& dy) {
  const View dx = room_by_sequence(pass, dy);
  if (dx == dy) return dx;
  pass.builder.emit<ops::ScatterAddRows>(
      {.table = pass.filled(dx), .index = pass.inputs.places, .in = dy});
  return dx;
}

}  // namespace trimtab
