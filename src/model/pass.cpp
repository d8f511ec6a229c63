#include "model/pass.h"

#include "ops/kinds/copy.h"
#include "ops/kinds/host.h"
#include "ops/kinds/rope.h"

namespace trimtab {

Inputs feed_inputs(Builder& builder, const Architecture& architecture, int64_t capacity) {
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
  Inputs inputs{
      .ids = feed("ids", Input::Ids, Symbol::Tokens),
      .positions = feed("positions", Input::Positions, Symbol::Tokens),
      .row_ends = feed("row_ends", Input::RowEnds, Symbol::Rows),
      .keys = feed("keys", Input::Keys, Symbol::Tokens, 2),
      .supervised_index = feed("supervised_index", Input::SupervisedIndex, Symbol::Supervised),
      .supervised_keys = feed("supervised_keys", Input::SupervisedKeys, Symbol::Supervised, 2),
      .labels = feed("labels", Input::Labels, Symbol::Supervised)};
  // After all feeds: the host would have to wait for the device before each one that came later.
  for (Op& copy : copies) builder.emit(std::move(copy));
  if (const auto& [frequencies, scale] = architecture.rope; !frequencies.empty()) {
    inputs.rope_table =
        builder.activation("rope_table", DType::F32, inputs.ids.rows, 2 * std::ssize(frequencies));
    builder.emit<ops::RopeTable>({.positions = inputs.positions, .table = inputs.rope_table},
                                 {frequencies, scale});
  }
  return inputs;
}

}  // namespace trimtab
