#include "model/embedding.h"

#include "model/tensor_group.h"
#include "ops/kinds/matmul.h"
#include "ops/kinds/rows.h"

namespace trimtab {
namespace {

void look_up(Pass& pass, ParameterId table, const View& index, const View& out, bool adding) {
  const Span& rows = pass.model.parameter(table).rows;
  pass.builder.emit<ops::GatherRows>({.table = pass.weights.value({table}),
                                      .index = index,
                                      .out = out,
                                      .addend = adding ? out : View{}},
                                     {rows.skipped}, {.cut = rows.cut()});
}

void look_up_backward(Pass& pass, ParameterId table, const View& index, const View& dy,
                      int64_t skipped_index) {
  const View dtable = pass.weights.gradient({table});
  if (!dtable) return;
  const Span& rows = pass.model.parameter(table).rows;
  pass.builder.emit<ops::ScatterAddRows>({.table = dtable, .index = index, .in = dy},
                                         {rows.skipped, skipped_index}, {.cut = rows.cut()});
}

/// For each token, 1 in the column of the trained token that it is.
View places_of(Pass& pass, const Lora& tokens) {
  const View places = pass.builder.activation("token_places", pass.dtype, pass.inputs.ids.rows,
                                              std::ssize(pass.model.trained_tokens));
  look_up(pass, tokens.b.front(), pass.inputs.ids, places, /*adding=*/false);
  return places;
}

}  // namespace

View look_up_words(Pass& pass, const WordTable& table) {
  const View x = pass.builder.activation("embedded", pass.dtype, pass.inputs.ids.rows,
                                         pass.model.parameter(table.slices.front()).cols.size);
  for (const ParameterId slice : table.slices)
    look_up(pass, slice, pass.inputs.ids, x, slice != table.slices.front());
  return x;
}

void look_up_words_backward(Pass& pass, const WordTable& table, const View& dy) {
  for (const ParameterId slice : table.slices)
    look_up_backward(pass, slice, pass.inputs.ids, dy, pass.model.architecture.padding_id);
}

View embedding_forward(Pass& pass) {
  const WordTable& table = pass.model.embedding;
  const View x = look_up_words(pass, table);
  if (table.lora) {
    pass.builder.emit<ops::Matmul>({.a = places_of(pass, *table.lora),
                                    .b = pass.weights.value({table.lora->a}),
                                    .addend = x,
                                    .out = x});
  }
  if (pass.model.positions)
    look_up(pass, *pass.model.positions, pass.inputs.positions, x, /*adding=*/true);
  const View scaled = pass.scaled(x, pass.model.architecture.embedding_scale, /*in_place=*/true);
  if (pass.training && pass.model.embedding_noise > 0) {
    pass.builder.emit<ops::AddNoise>({scaled, pass.inputs.keys, pass.inputs.lengths},
                                     {pass.model.embedding_noise},
                                     {.copies = pass.model.partition.tensor_ranks});
  }
  return sum_tokens(pass, pass.dropped(pass.model.embedding_dropout, scaled));
}

void embedding_backward(Pass& pass, const View& dy) {
  const WordTable& table = pass.model.embedding;
  const View dx = pass.scaled(pass.dropped(pass.model.embedding_dropout, gather_tokens(pass, dy)),
                              pass.model.architecture.embedding_scale, /*in_place=*/true);
  look_up_words_backward(pass, table, dx);
  if (table.lora) {
    const View drows = pass.weights.gradient({table.lora->a});
    pass.builder.emit<ops::Matmul>(
        {.a = places_of(pass, *table.lora), .b = dx, .addend = drows, .out = drows},
        {.transpose_a = true});
  }
  if (pass.model.positions)
    look_up_backward(pass, *pass.model.positions, pass.inputs.positions, dx, -1);
}

}  // namespace trimtab
