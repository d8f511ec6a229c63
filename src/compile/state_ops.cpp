#include "compile/state_ops.h"

#include <algorithm>

#include "compile/transfers.h"
#include "ops/kinds/collectives.h"
#include "ops/kinds/host.h"
#include "ops/kinds/sum.h"
#include "ops/kinds/zero.h"

namespace trimtab {
namespace {

/// The device computes on its own state, and the host on all that is offloaded.
Arena site_of(const Home& home) {
  return home.arena == Arena::Device ? Arena::Device : Arena::Host;
}

/// Room for the fp32 values of stored state, which is that state itself unless it is coded.
View room_for_values(Builder& builder, const Stored& stored, const View& near) {
  if (!stored.code) return near;
  View like = near.piece(0, 1, stored.elements(near));
  like.dtype = DType::F32;
  return buffer_like(builder, like, builder.program().medium(near));
}

View decoded(Builder& builder, const Stored& stored, const View& near) {
  const View values = room_for_values(builder, stored, near);
  if (stored.code) builder.emit<ops::DecodeState>({.words = near, .values = values}, *stored.code);
  return values;
}

void encode(Builder& builder, const Stored& stored, const View& values, const View& near) {
  if (stored.code) builder.emit<ops::EncodeState>({.values = values, .words = near}, *stored.code);
}

}  // namespace

StateOps::StateOps(Builder& builder, const ParameterStore& store, const Optimizer& optimizer)
    : builder_(builder), store_(store), optimizer_(optimizer), slots_(optimizer.slots()) {
  for (const ParameterGroup& group : store.groups()) {
    if (!group.trainable) continue;
    trainable_.push_back(&group);
    if (group.gradient.home.resident()) unreduced_.push_back(&group);
  }
}

int StateOps::ranks_of(const ParameterGroup& group) const {
  return builder_.program().mesh.size(group.weights.axis);
}

void StateOps::barrier_if_shared(bool only_trainable) {
  const auto shared = [&](const ParameterGroup& group) {
    return is_shared(group.weights.home.arena) && (group.trainable || !only_trainable);
  };
  if (std::ranges::any_of(store_.groups(), shared)) builder_.emit<ops::Barrier>({});
}

void StateOps::transfer(bool loading, const ParameterGroup& group, const Stored& stored, int parts,
                        std::string_view slot) {
  constexpr int64_t kPiece = int64_t{16} * 1024 * 1024;
  const View own = stored.share(parts);
  const Arena medium = builder_.program().medium(own);
  const Arena site = medium == Arena::Host ? medium : builder_.program().io_arena();
  const int64_t size = stored.elements(own);
  const int64_t most = medium == site ? size : kPiece;
  for_pieces(size, stored.code ? store_.piece() : most, [&](const Cutter& piece) {
    const View home = stored.piece(own, piece.first, piece.count);
    const View near = stand_in(builder_, home, site);
    const TransferAttrs attrs{group.members, parts, std::string(slot), size, piece.first};
    if (loading) {
      const View values = room_for_values(builder_, stored, near);
      builder_.emit<ops::Load>({.out = values}, attrs);
      encode(builder_, stored, values, near);
      copy(builder_, near, home, Stream::Compute);
    } else {
      copy(builder_, home, near, Stream::Compute);
      builder_.emit<ops::Store>({.in = decoded(builder_, stored, near)}, attrs);
    }
  });
}

void StateOps::load() {
  barrier_if_shared(/*only_trainable=*/false);
  for (const ParameterGroup& group : store_.groups()) {
    const auto load = [&](const Stored& stored, std::string_view slot) {
      if (stored) transfer(/*loading=*/true, group, stored, store_.writers(stored), slot);
    };
    load(group.weights, kWeightsSlot);
    load(group.master, kWeightsSlot);
    for (std::size_t i = 0; i < group.slots.size(); ++i) load(group.slots[i], slots_[i].name);
  }
  barrier_if_shared(/*only_trainable=*/false);
}

void StateOps::save(const ParameterGroup& group, const Stored& stored, std::string_view slot) {
  transfer(/*loading=*/false, group, stored,
           stored.home.parts == 1 ? ranks_of(group) : stored.home.parts, slot);
}

void StateOps::save_weights() {
  for (const ParameterGroup* group : trainable_)
    save(*group, group->master ? group->master : group->weights, kWeightsSlot);
}

void StateOps::save_slots() {
  for (std::size_t i = 0; i < slots_.size(); ++i) {
    for (const ParameterGroup* group : trainable_) save(*group, group->slots[i], slots_[i].name);
  }
}

void StateOps::clear(const Stored& stored) {
  if (stored.home.arena != Arena::Disk) {
    builder_.emit<ops::Zero>({.out = stored.buffer});
    return;
  }
  const int64_t size = std::min(stored.buffer.cols, store_.piece());
  const View zeros = buffer_like(builder_, stored.buffer.piece(0, 1, size), Arena::Host);
  builder_.emit<ops::Zero>({.out = zeros});
  for_pieces(stored.buffer.cols, size, [&](const auto& piece) {
    const View home = piece(stored.buffer);
    copy(builder_, zeros.piece(0, 1, home.cols), home, Stream::Compute);
  });
}

void StateOps::clear_gradients() {
  for (const ParameterGroup* group : trainable_) clear(group->gradient);
}

void StateOps::reduce_resident_gradients(int first_block) {
  for (; !unreduced_.empty() && unreduced_.back()->block >= first_block; unreduced_.pop_back()) {
    const ParameterGroup& group = *unreduced_.back();
    if (group.optimizer.parts == ranks_of(group)) {
      reduce_scatter(builder_, group.gradient.buffer, group.gradient.axis);
    } else {
      builder_.all_reduce(group.gradient.buffer, group.gradient.axis);
    }
  }
}

void StateOps::reduce_partial_gradients() {
  for (const ParameterGroup* group : trainable_) {
    if (!group->partial) continue;
    const Stored& gradient = group->gradient;
    const bool on_all = group->copies == builder_.program().mesh.size(Axis::Tensor);
    const int ranks = ranks_of(*group);
    const View current = group->optimizer.parts == ranks ? gradient.share(ranks) : gradient.buffer;
    const bool staged = gradient.home.arena != Arena::Device;
    for_pieces(current.cols, staged ? store_.piece() : current.cols, [&](const auto& piece) {
      const View sum = fetch(builder_, piece(current), Arena::Device);
      builder_.all_reduce(sum, on_all ? Axis::Tensor : Axis::KeyValue);
      copy(builder_, sum, piece(current), Stream::Copy);
      builder_.end_stretch();
    });
  }
}

void StateOps::sum_squares(const View& total) {
  for (const Arena site : {Arena::Device, Arena::Host}) {
    const auto there = [&](const ParameterGroup* group) {
      return site_of(group->gradient.home) == site;
    };
    if (std::ranges::none_of(trainable_, there)) continue;
    const View sum = fetch(builder_, total, site);
    for (const ParameterGroup* group : trainable_) {
      if (!there(group)) continue;
      const View own = group->gradient.share(ranks_of(*group));
      const bool staged = group->gradient.home.arena != site;
      for_pieces(own.cols, staged ? store_.piece() : own.cols, [&](const auto& piece) {
        builder_.emit<ops::Sum>({.in = fetch(builder_, piece(own), site), .total = sum},
                                {.squares = true}, {.copies = group->copies});
        builder_.end_stretch();
      });
    }
    copy(builder_, sum, total, Stream::Copy);
  }
}

void StateOps::update() {
  barrier_if_shared(/*only_trainable=*/true);
  for (const ParameterGroup* group : trainable_) update(*group);
  barrier_if_shared(/*only_trainable=*/true);
}

void StateOps::update(const ParameterGroup& group) {
  const Stored& weights = group.weights;
  const int parts = group.optimizer.parts;
  const int writers = store_.writers(weights);
  if (parts == writers || weights.home.resident()) {
    step(group, weights.share(parts));
    if (parts != writers) all_gather(builder_, weights.buffer, weights.axis);
    return;
  }
  // Offloaded weights that other nodes hold too: the new parts meet on the device.
  const View whole = buffer_like(builder_, weights.buffer, Arena::Device);
  const View own = whole.share(parts, weights.axis);
  if (!group.master) copy(builder_, weights.share(parts), own, Stream::Copy);
  step(group, own);
  all_gather(builder_, whole, weights.axis);
  if (!group.master && is_shared(weights.home.arena)) builder_.emit<ops::Barrier>({});
  copy(builder_, whole.share(writers, weights.axis), weights.share(writers), Stream::Communication);
}

void StateOps::step(const ParameterGroup& group, const View& weights) {
  const Arena site = site_of(group.optimizer);
  const View master = group.master ? group.master.buffer : weights;
  const View gradient = group.gradient.share(group.optimizer.parts);
  const Program& program = builder_.program();
  const bool staged = group.optimizer.arena != site || program.medium(weights) != site ||
                      program.medium(gradient) != site || group.slots.front().code;

  for_pieces(weights.cols, staged ? store_.piece() : weights.cols, [&](const Cutter& piece) {
    const auto fetched = [&](const View& home) { return fetch(builder_, piece(home), site); };
    UpdateOperands at{
        .master = fetched(master), .gradient = fetched(gradient), .decays = group.decays};
    const auto home_of = [&](const Stored& slot) {
      return slot.piece(slot.buffer, piece.first, piece.count);
    };
    std::vector<View> near;
    for (const Stored& slot : group.slots)
      at.slots.push_back(
          decoded(builder_, slot, near.emplace_back(fetch(builder_, home_of(slot), site))));
    if (group.master) at.narrow = stand_in(builder_, piece(weights), site);
    optimizer_.emit_update(builder_, at);
    copy(builder_, at.master, piece(master), Stream::Copy);
    for (std::size_t i = 0; i < at.slots.size(); ++i) {
      encode(builder_, group.slots[i], at.slots[i], near[i]);
      copy(builder_, near[i], home_of(group.slots[i]), Stream::Copy);
    }
    if (group.master) copy(builder_, at.narrow, piece(weights), Stream::Copy);
    builder_.end_stretch();
  });
}

}  // namespace trimtab
