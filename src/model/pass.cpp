#include "model/pass.h"

#include "ops/kinds/copy.h"
#include "ops/kinds/host.h"
#include "ops/kinds/scale.h"
#include "ops/kinds/zero.h"

namespace trimtab {

Inputs feed_inputs(Builder& builder, int64_t capacity) {
  std::vector<Op> copies;
  const auto feed = [&](const char* name, Input input, Symbol symbol, int64_t cols = 1) {
    const View view = builder.activation(name, DType::I32, {capacity, symbol}, cols);
    Buffer staged = builder.program().buffer(view.buffer);
    staged.arena = builder.program().io_arena();
    const View fed = staged.arena == Arena::Device ? view : builder.add_buffer(staged);
    builder.emit<ops::Feed>({.out = fed}, {input});
    if (fed != view) copies.push_back(make_op<ops::Copy>({.in = fed, .out = view}));
    return view;
  };
  const Inputs inputs{
      .ids = feed("ids", Input::Ids, Symbol::Tokens),
      .positions = feed("positions", Input::Positions, Symbol::Tokens),
      .row_ends = feed("row_ends", Input::RowEnds, Symbol::Rows),
      .keys = feed("keys", Input::Keys, Symbol::Tokens, 2),
      .supervised_index = feed("supervised_index", Input::SupervisedIndex, Symbol::Supervised),
      .supervised_keys = feed("supervised_keys", Input::SupervisedKeys, Symbol::Supervised, 2),
      .labels = feed("labels", Input::Labels, Symbol::Supervised)};
  // After all feeds: the host would have to wait for the device before each one that came later.
  for (Op& copy : copies) builder.emit(std::move(copy));
  return inputs;
}

View Pass::rope_table(const Rope& rope) {
  const auto found = std::ranges::find(rope_tables, rope, &std::pair<Rope, View>::first);
  if (found != rope_tables.end()) return found->second;
  const View table = builder.activation("rope_table", DType::F32, inputs.ids.rows,
                                        2 * std::ssize(rope.frequencies));
  builder.emit<ops::RopeTable>({.positions = inputs.positions, .table = table}, rope);
  return rope_tables.emplace_back(rope, table).second;
}

View Pass::room(std::string name, DType of, Extent rows, int64_t cols) const {
  if (!rows.fixed()) return builder.activation(std::move(name), of, rows, cols);
  return builder.activation(std::move(name), of, {1}, rows.capacity * cols)
      .piece(0, rows.capacity, cols);
}

View Pass::filled(const View& x, float value) const {
  builder.emit<ops::Zero>({.out = x});
  if (value != 0) builder.emit<ops::Scale>({.in = x, .out = x}, {.shift = value});
  return x;
}

View Pass::scaled(const View& x, float scale, bool in_place) const {
  if (scale == 1) return x;
  const View out = in_place ? x : beside(x, ".scaled");
  builder.emit<ops::Scale>({.in = x, .out = out}, {scale});
  return out;
}

}  // namespace trimtab
