#include "model/embedding.h"

#include "model/tensor_group.h"

namespace trimtab {
namespace {

void look_up(Pass& pass, ParameterId table, const View& index, const View& out, bool adding) {
  const Span& rows = pass.model.parameter(table).rows;
  pass.builder.emit({.kind = OpKind::GatherRows,
                     .operands = {pass.weights.value({table}), index, out, adding ? out : View{}},
                     .attrs = TableAttrs{rows.skipped},
                     .cut = rows.cut()});
}

void look_up_backward(Pass& pass, ParameterId table, const View& index, const View& dy,
                      int64_t skipped_index) {
  const View dtable = pass.weights.gradient({table});
  if (!dtable) return;
  const Span& rows = pass.model.parameter(table).rows;
  pass.builder.emit({.kind = OpKind::ScatterAddRows,
                     .operands = {dtable, index, dy},
                     .attrs = TableAttrs{rows.skipped, skipped_index},
                     .cut = rows.cut()});
}

/// For each token, 1 in the column of the trained token that it is.
View places_of(Pass& pass, const Lora& tokens) {
  const View places = pass.builder.activation("token_places", pass.dtype, pass.inputs.ids.rows,
                                              std::ssize(pass.model.trained_tokens));
  look_up(pass, tokens.b.front(), pass.inputs.ids, places, /*adding=*/false);
  return places;
}

}  // namespace

View embedding_forward(Pass& pass) {
  const WordTable& table = pass.model.embedding;
  const View x = pass.builder.activation("embedded", pass.dtype, pass.inputs.ids.rows,
                                         pass.model.architecture.hidden);
  for (const ParameterId slice : table.slices)
    look_up(pass, slice, pass.inputs.ids, x, slice != table.slices.front());
  if (table.lora) {
    pass.builder.emit(OpKind::Matmul,
                      {places_of(pass, *table.lora), pass.weights.value({table.lora->a}), {}, x, x},
                      MatmulAttrs{});
  }
  if (pass.model.positions)
    look_up(pass, *pass.model.positions, pass.inputs.positions, x, /*adding=*/true);
  return sum_tokens(pass, pass.dropped(pass.model.embedding_dropout, x));
}

void embedding_backward(Pass& pass, const View& dy) {
  const WordTable& table = pass.model.embedding;
  const View dx = pass.dropped(pass.model.embedding_dropout, gather_tokens(pass, dy));
  for (const ParameterId slice : table.slices)
    look_up_backward(pass, slice, pass.inputs.ids, dx, pass.model.architecture.padding_id);
  if (table.lora) {
    const View drows = pass.weights.gradient({table.lora->a});
    pass.builder.emit(OpKind::Matmul, {places_of(pass, *table.lora), dx, {}, drows, drows},
                      MatmulAttrs{.transpose_a = true});
  }
  if (pass.model.positions)
    look_up_backward(pass, *pass.model.positions, pass.inputs.positions, dx, -1);
}

}  // namespace trimtab
