#include "model/sequences.h"

#include "model/long_row.h"
#include "ops/kinds/convert.h"
#include "ops/kinds/rows.h"

namespace trimtab {
namespace {

View picked(Pass& pass, const View& x, const View& index, const char* suffix) {
  if (!index) return x;
  const View out = pass.beside(x, suffix, index.rows);
  pass.builder.emit<ops::GatherRows>({.table = x, .index = index, .out = out});
  return out;
}

}  // namespace

View by_sequence(Pass& pass, const View& x) {
  if (pass.long_row != nullptr) return gather_tiles(pass, x);
  return picked(pass, x, pass.inputs.sources, ".by_sequence");
}

View room_by_sequence(Pass& pass, const View& dx) {
  const View& like = pass.inputs.sequence_positions;
  return like == pass.inputs.positions ? dx : pass.beside(dx, ".by_sequence", like.rows);
}

void sum_copies(Pass& pass, const View& of_sequences, const View& dx) {
  if (of_sequences == dx) return;
  if (pass.long_row != nullptr) {
    pass.builder.emit<ops::Convert>({.in = sum_tiles(pass, of_sequences), .out = dx});
    return;
  }
  pass.builder.emit<ops::ScatterAddRows>(
      {.table = pass.filled(dx), .index = pass.inputs.sources, .in = of_sequences});
}

View by_token(Pass& pass, const View& x) {
  const Extent own = pass.inputs.ids.rows;
  if (pass.long_row != nullptr && x.rows != own) return x.at(Start::OwnTile, own);
  return picked(pass, x, pass.inputs.places, ".by_token");
}

View by_token_backward(Pass& pass, const View& dy) {
  const View dx = room_by_sequence(pass, dy);
  if (dx == dy) return dx;
  if (pass.long_row != nullptr) {
    pass.builder.emit<ops::Convert>({.in = dy, .out = by_token(pass, pass.filled(dx))});
    return dx;
  }
  pass.builder.emit<ops::ScatterAddRows>(
      {.table = pass.filled(dx), .index = pass.inputs.places, .in = dy});
  return dx;
}

}  // namespace trimtab
