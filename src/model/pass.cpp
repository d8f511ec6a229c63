#include "model/pass.h"

#include "ops/kinds/copy.h"
#include "ops/kinds/scale.h"
#include "ops/kinds/zero.h"

namespace trimtab {
namespace {

/// The view itself if the host reaches it, and else a buffer like it that it does.
View near_host(Builder& builder, const View& view) {
  Buffer staged = builder.program().buffer(view.buffer);
  staged.arena = builder.program().io_arena();
  return staged.arena == Arena::Device ? view : builder.add_buffer(staged);
}

}  // namespace

View Feeder::operator()(const char* name, Input input, int64_t capacity) {
  const View view =
      builder_.activation(name, dtype_of(input), {capacity, symbol_of(input)}, width_of(input));
  const View fed = near_host(builder_, view);
  builder_.emit<ops::Feed>({.out = fed}, {input});
  if (fed != view) copies_.push_back(make_op<ops::Copy>({.in = fed, .out = view}));
  return view;
}

Inputs Feeder::of_tokens(int64_t tokens, int64_t supervised) {
  Feeder& feed = *this;
  return {.ids = feed("ids", Input::Ids, tokens),
          .positions = feed("positions", Input::Positions, tokens),
          .row_ends = feed("row_ends", Input::RowEnds, tokens),
          .keys = feed("keys", Input::Keys, tokens),
          .lengths = feed("lengths", Input::Lengths, tokens),
          .supervised_index = feed("supervised_index", Input::SupervisedIndex, supervised),
          .supervised_keys = feed("supervised_keys", Input::SupervisedKeys, supervised),
          .labels = feed("labels", Input::Labels, supervised)};
}

void Feeder::finish() {
  for (Op& copy : copies_) builder_.emit(std::move(copy));
}

Inputs feed_inputs(Builder& builder, int64_t capacity, bool of_pairs) {
  Feeder feed(builder);
  Inputs inputs = feed.of_tokens(capacity, capacity);
  if (of_pairs) {
    inputs.sequence_ends = feed("sequence_ends", Input::SequenceEnds, capacity);
    inputs.sequence_positions = feed("sequence_positions", Input::SequencePositions, 2 * capacity);
    inputs.sources = feed("sources", Input::Sources, 2 * capacity);
    inputs.places = feed("places", Input::Places, capacity);
  }
  feed.finish();
  return inputs;
}

void fetch_result(Builder& builder, const View& value, Result result) {
  const View near = near_host(builder, value);
  if (near != value) builder.emit<ops::Copy>({.in = value, .out = near});
  builder.emit<ops::Fetch>({.value = near}, {result});
}

View feed_weights(Builder& builder, Extent rows) {
  const View weights = builder.activation("token_weights", DType::F32, rows, 1);
  const View near = near_host(builder, weights);
  builder.emit<ops::Feed>({.out = near}, {Input::Weights});
  if (near != weights) builder.emit<ops::Copy>({.in = near, .out = weights});
  return weights;
}

View Pass::rope_table(const Rope& rope) {
  const auto found = std::ranges::find(rope_tables, rope, &std::pair<Rope, View>::first);
  if (found != rope_tables.end()) return found->second;
  const View table = builder.activation("rope_table", DType::F32, inputs.ids.rows,
                                        2 * std::ssize(rope.frequencies));
  builder.emit<ops::RopeTable>(
      {inputs.positions, table, rope.long_frequencies.empty() ? View{} : inputs.lengths}, rope);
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
