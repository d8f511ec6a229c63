#include "model/cache.h"

#include "ops/kinds/cache.h"
#include "ops/kinds/rows.h"
#include "ops/kinds/zero.h"

namespace trimtab {
namespace {

View lasting(Pass& pass, const std::string& name, DType dtype, int64_t rows, int64_t cols) {
  const View all = pass.builder.add_buffer(
      {.name = name, .dtype = dtype, .width = rows * cols, .scope = Scope::Step});
  pass.builder.emit_at_start(make_op<ops::Zero>({.out = all}));
  return all.piece(0, rows, cols);
}

}  // namespace

void feed_cache_inputs(Pass& pass, CacheSize size, int64_t tokens) {
  const int64_t padding = pass.model.partition.token_multiple() - 1;
  Feeder feed(pass.builder);
  pass.inputs = feed.of_tokens(tokens, size.slots);
  pass.cache = {.size = size,
                .slots = feed("slots", Input::Slots, tokens),
                .places = feed("places", Input::Places, tokens),
                .sources = feed("sources", Input::Sources, size.slots * size.length + padding),
                .key_ends = feed("sequence_ends", Input::SequenceEnds, tokens)};
  feed.finish();
}

View with_earlier_tokens(Pass& pass, const View& x) {
  Cache& cache = pass.cache;
  const std::string name = pass.builder.program().buffer(x.buffer).name;
  View& table = cache.tables[{x.buffer, x.offset}];
  if (!table) {
    // The last row is for padding.
    table =
        lasting(pass, name + ".cache", x.dtype, cache.size.slots * cache.size.length + 1, x.cols);
    pass.builder.emit<ops::StoreRows>({.table = table, .index = cache.places, .in = x});
  }
  const View all = pass.builder.activation(name + ".so_far", x.dtype, cache.sources.rows, x.cols);
  pass.builder.emit<ops::GatherRows>({.table = table, .index = cache.sources, .out = all});
  return all;
}

View slot_states(Pass& pass, const std::string& name, int64_t width) {
  return lasting(pass, name + ".state", DType::F32, pass.cache.size.slots, width);
}

}  // namespace trimtab
