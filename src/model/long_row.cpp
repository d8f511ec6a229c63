#include "model/long_row.h"

#include <utility>

#include "core/text.h"
#include "ops/kinds/add.h"
#include "ops/kinds/collectives.h"
#include "ops/kinds/control.h"
#include "ops/kinds/convert.h"
#include "ops/kinds/copy.h"
#include "ops/kinds/residual.h"
#include "ops/kinds/zero.h"
#include "trimtab/error.h"

namespace trimtab {
namespace {

Extent round_of(const Pass& pass) { return pass.inputs.sequence_positions.rows; }
bool is_divided(const Pass& pass) { return round_of(pass) != pass.inputs.ids.rows; }

void convert(Pass& pass, const View& in, const View& out) {
  pass.builder.emit<ops::Convert>({.in = in, .out = out});
}

View contiguous(Pass& pass, const View& x) {
  if (x.stride == x.cols) return x;
  const View copy = pass.beside(x, ".contiguous");
  convert(pass, x, copy);
  return copy;
}

/// Attention's backward keeps gradients for all keys of each head that it is given. A CPU's threads
/// each need a head.
int64_t head_groups(const Target& target, int64_t kv_heads, int64_t heads) {
  const int64_t least = target.device == Device::Cpu ? target.threads : 1;
  int64_t groups = 4;
  while (groups > 1 && (kv_heads % groups != 0 || heads / groups < least)) --groups;
  return groups;
}

}  // namespace

View gather_tiles(Pass& pass, const View& x) {
  if (!is_divided(pass)) return x;
  const View round = pass.beside(x, ".round", round_of(pass));
  pass.builder.communicate<ops::GatherTiles>({.share = contiguous(pass, x), .whole = round});
  return round;
}

View sum_tiles(Pass& pass, const View& term) {
  if (!is_divided(pass)) return term;
  const View own = pass.beside(term, ".own", pass.inputs.ids.rows);
  pass.builder.communicate<ops::ScatterTiles>({.whole = contiguous(pass, term), .share = own});
  return own;
}

void LongRow::begin(Pass& pass, bool fills) {
  // Far more than any convolution has taps.
  constexpr int64_t kMostHalo = 256;
  const int64_t tile = shape_.tile;
  Feeder feed(builder_);
  pass.long_row = this;
  pass.inputs = feed.of_tokens(tile, tile);
  if (shape_.ranks > 1) {
    pass.inputs.sequence_ends = feed("sequence_ends", Input::SequenceEnds, tile);
    pass.inputs.sequence_positions =
        feed("sequence_positions", Input::SequencePositions, shape_.round());
  }
  shares_ = feed("shares", Input::Shares, tile);
  key_ends_ = feed("key_ends", Input::KeyEnds, tile);
  window_ends_ = feed("window_ends", Input::WindowEnds, tile);
  extended_positions_ =
      feed("extended_positions", Input::ExtendedPositions, shape_.round() + kMostHalo);
  feed.finish();
  fills_ = fills;
  carries_ = false;
}

View LongRow::table(const std::string& name, DType dtype, Extent rows, int64_t cols, bool cleared,
                    Arena arena) {
  View& table = tables_[cat(name, cols, name_of(dtype))];
  if (table) return table;
  table = builder_.add_buffer(
      {"row." + name, dtype, rows, cols, Purpose::Activations, Scope::Step, arena});
  builder_.emit_at_start(make_op<ops::Reserve>({.table = table}));
  if (cleared) cleared_.push_back(table);
  return table;
}

void LongRow::emit_clearing() {
  for (const View& table : cleared_) builder_.emit<ops::Zero>({.out = table});
}

/// Keys beside values, or their gradients.
struct LongRow::Keys {
  View seen;   ///< By the tile.
  View round;  ///< The round's own.
  View ends;
  // Of an offloaded window: its copy on the device, and where that and the round belong.
  View near = {};
  View home = {};
  View rounds_home = {};
};

LongRow::Keys LongRow::keys_of(Pass& pass, bool of_gradients, int64_t width,
                               const AttentionAttrs& attrs, int shared_as) {
  const char* kind = of_gradients ? "keys_and_values.gradient" : "keys_and_values";
  const DType dtype = of_gradients ? DType::F32 : pass.dtype;
  const Extent all{shape_.tokens(), Symbol::Keys};
  const Extent stored{shape_.tokens(), Symbol::Stored};
  if (shared_as >= 0) {
    const View shared =
        table(cat(kind, ".shared", shared_as), dtype,
              {stored.capacity * shape_.sequences, Symbol::Stored}, width, of_gradients);
    return {shared.at(Start::SharedSequence, all), shared.at(Start::SharedRound, round_of(pass)),
            key_ends_};
  }
  // A mask of dropout counts keys from the first of the sequence.
  if (shape_.window == 0 && attrs.dropout == 0) shape_.window = attrs.window;
  if (attrs.window == 0 || attrs.window != shape_.window || attrs.dropout > 0) {
    const View whole = table(kind, dtype, stored, width, of_gradients);
    return {whole.at(Start::First, all), whole.at(Start::Round, round_of(pass)), key_ends_};
  }

  const int64_t most = std::min(shape_.tokens(), shape_.window - 1 + shape_.round());
  const Extent seen{most, Symbol::WindowKeys};
  const View whole =
      offloads_ ? table(cat(kind, ".offloaded"), dtype, stored, width, of_gradients, Arena::Host)
                : table(kind, dtype, stored, width, of_gradients);
  const View round = whole.at(Start::Round, round_of(pass));
  if (!offloads_) return {whole.at(Start::Window, seen), round, window_ends_};
  const View home = whole.at(Start::Window, {most, Symbol::WindowSpan});
  const View near = pass.beside(home, "@device");
  builder_.prefetch(make_op<ops::Copy>({.in = home, .out = near}, {}, {.stream = Stream::Copy}));
  return {near.at(Start::First, seen),
          near.at(Start::RoundInWindow, round_of(pass)),
          window_ends_,
          near,
          home,
          round};
}

void LongRow::attend(Pass& pass, OperandsOf<ops::Attention> operands, AttentionAttrs attrs,
                     int shared_as) {
  const int64_t width =
      operands.k ? shared_widths_[shared_as] = operands.k.cols : shared_widths_.at(shared_as);
  const Keys keys = keys_of(pass, /*of_gradients=*/false, 2 * width, attrs, shared_as);
  if (fills_ && operands.k) {
    const View own =
        is_divided(pass) ? pass.beside(keys.round, ".own", operands.k.rows) : keys.round;
    convert(pass, operands.k, own.columns(0, width));
    convert(pass, operands.v, own.columns(width, width));
    if (is_divided(pass))
      builder_.communicate<ops::GatherTiles>({.share = own, .whole = keys.round});
    if (keys.near)
      builder_.emit<ops::Copy>({keys.round, keys.rounds_home}, {}, {.stream = Stream::Copy});
    carries_ |= shared_as < 0;
  }
  operands.k = keys.seen.columns(0, width);
  operands.v = keys.seen.columns(width, width);
  operands.row_ends = pass.inputs.row_ends;
  operands.key_ends = keys.ends;
  attrs.longest_row = keys.seen.rows.capacity;
  builder_.emit<ops::Attention>(operands, attrs);
}

void LongRow::attend_backward(Pass& pass, OperandsOf<ops::AttentionBackward> operands,
                              AttentionAttrs attrs, int shared_as) {
  const int64_t width = operands.dk ? operands.dk.cols : shared_widths_.at(shared_as);
  const Keys keys = keys_of(pass, /*of_gradients=*/false, 2 * width, attrs, shared_as);
  const Keys sums = keys_of(pass, /*of_gradients=*/true, 2 * width, attrs, shared_as);
  attrs.longest_row = keys.seen.rows.capacity;
  const int64_t groups =
      head_groups(builder_.program().target, width / attrs.head_dim, operands.logsumexp.cols);
  for (int64_t group = 0; group < groups; ++group) {
    const auto own = [&](const View& all) {
      return all ? all.columns(group * (all.cols / groups), all.cols / groups) : all;
    };
    const View k = own(keys.seen.columns(0, width));
    const View dk = pass.beside(k, ".dk");
    const View dv = pass.beside(k, ".dv");
    builder_.emit<ops::AttentionBackward>(
        {own(operands.q), k, own(keys.seen.columns(width, width)), pass.inputs.row_ends,
         own(operands.out), own(operands.logsumexp), own(operands.dout), own(operands.dq), dk, dv,
         own(operands.head_keys), keys.ends},
        attrs);
    builder_.emit<ops::Accumulate>({dk, own(sums.seen.columns(0, width))});
    builder_.emit<ops::Accumulate>({dv, own(sums.seen.columns(width, width))});
  }
  if (operands.dk) {  // no later query is left to add to the round's
    const View own = sum_tiles(pass, sums.round);
    convert(pass, own.columns(0, width), operands.dk);
    convert(pass, own.columns(width, width), operands.dv);
    builder_.emit<ops::Zero>({.out = sums.round});
  }
  if (sums.near) builder_.emit<ops::Copy>({sums.near, sums.home}, {}, {.stream = Stream::Copy});
}

View LongRow::with_halo(Pass& pass, const View& x, int64_t halo) {
  const Extent extended = extended_positions_.rows;
  if ((shape_.halo != 0 && shape_.halo != halo) || shape_.round() + halo > extended.capacity)
    throw InputError("this model's convolutions cannot run in tiles; raise micro_batch_tokens");
  shape_.halo = halo;
  const Extent rows{std::max<int64_t>(halo, 1), Symbol::Halo};
  const View history =
      table("halos", x.dtype, {(shape_.rounds + 1) * rows.capacity, Symbol::Stored}, x.cols, true);
  const View all = pass.beside(x, ".extended", extended);
  convert(pass, history.at(Start::History, rows), all.at(Start::First, rows));
  convert(pass, x, all.at(Start::AfterHalo, x.rows));
  if (fills_) convert(pass, all.at(Start::NextHalo, rows), history.at(Start::NextHistory, rows));
  carries_ |= fills_;
  return all;
}

void LongRow::with_halo_backward(Pass& pass, const View& dextended, const View& dx) {
  const Extent rows{std::max<int64_t>(shape_.halo, 1), Symbol::Halo};
  const View carried = table("dhalo", dx.dtype, rows, dx.cols, true);
  builder_.emit<ops::Residual>({.x = dextended.at(Start::NextHalo, rows), .addend = carried});
  convert(pass, dextended.at(Start::First, rows), carried);
  convert(pass, dextended.at(Start::AfterHalo, dx.rows), dx);
}

View LongRow::states(int64_t size) {
  return table("states", DType::F32, {shape_.rounds + 1, Symbol::Stored}, size, true);
}

View LongRow::first_state(int64_t size) { return states(size).at(Start::State, {1}); }

View LongRow::state_gradient(int64_t size) { return table("dstate", DType::F32, {1}, size, true); }

void LongRow::keep_state(const View& last) {
  if (!fills_) return;
  builder_.emit<ops::Convert>({.in = last, .out = states(last.cols).at(Start::NextState, {1})});
  carries_ = true;
}

}  // namespace trimtab
