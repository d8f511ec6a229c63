#include "compile/weight_schedule.h"

#include "compile/transfers.h"

namespace trimtab {
namespace {

/// One stream carries all the ops for a group, so that they need no await between them.
Stream stream_for(const Stored& stored) {
  return stored.home.parts > 1 ? Stream::Communication : Stream::Copy;
}

}  // namespace

WeightSchedule::Present& WeightSchedule::present(ParameterId parameter) {
  const std::size_t group = store_.group_of(parameter);
  if (model_.parameter(parameter).is_slice()) {
    if (slice_ && *slice_ != group) {
      let_go(*slice_);
      builder_.end_stretch();
    }
    slice_ = group;
  }
  return present_[group];
}

View WeightSchedule::value(const Fused& parameters) {
  if (parameters.empty()) return {};
  const Stored& stored = store_.groups()[store_.group_of(parameters.front())].weights;
  View& whole = present(parameters.front()).weights;
  if (!whole) whole = stored.home.resident() ? stored.buffer : gather(stored);
  return whole.dtype == DType::I32 ? dequantize(parameters, whole)
                                   : store_.within(parameters, whole);
}

View WeightSchedule::dequantize(const Fused& parameters, const View& words) {
  const Parameter& first = model_.parameter(parameters.front());
  const int64_t cols = first.cols.size;
  int64_t rows = 0;
  for (const ParameterId id : parameters) rows += model_.parameter(id).rows.size;
  const View all = builder_.add_buffer({.name = first.name + ".dequantised",
                                        .dtype = dtype_,
                                        .width = rows * cols,
                                        .purpose = Purpose::Weights});
  int64_t done = 0;
  for (const ParameterId id : parameters) {
    const Parameter& parameter = model_.parameter(id);
    const View out = all.piece(done, parameter.rows.size, cols);
    builder_.emit(OpKind::Dequantize, {store_.within({id}, words), out},
                  parameter.packed.value_or(Nf4Layout{}));
    done += out.span();
  }
  return all.piece(0, rows, cols);
}

View WeightSchedule::gradient(const Fused& parameters) {
  if (parameters.empty()) return {};
  const Stored& stored = store_.groups()[store_.group_of(parameters.front())].gradient;
  if (!stored) return {};
  if (stored.home.resident()) return store_.within(parameters, stored.buffer);
  View& whole = present(parameters.front()).gradient;
  if (!whole) {
    whole = whole_buffer(stored);
    builder_.emit(OpKind::Zero, {whole});
  }
  return store_.within(parameters, whole);
}

void WeightSchedule::end_layer() {
  while (!present_.empty()) let_go(present_.begin()->first);
  slice_.reset();
  builder_.end_stretch();
}

View WeightSchedule::whole_buffer(const Stored& stored) {
  const View shape = stored.buffer.piece(0, 1, stored.buffer.cols * stored.home.parts);
  return buffer_like(builder_, shape, Arena::Device);
}

View WeightSchedule::gather(const Stored& weights) {
  const View whole = whole_buffer(weights);
  const View own = whole.share(weights.home.parts);
  const Stream stream = stream_for(weights);
  prefetch(builder_, weights.buffer, own, stream);
  if (own != whole)
    builder_.prefetch({.kind = OpKind::AllGather, .operands = {own, whole}, .stream = stream});
  return whole;
}

void WeightSchedule::let_go(std::size_t group) {
  const View gradient = present_.extract(group).mapped().gradient;
  if (gradient) send_home(gradient, store_.groups()[group].gradient);
}

void WeightSchedule::send_home(const View& whole, const Stored& gradient) {
  const Stream stream = stream_for(gradient);
  const auto add = [&](const View& in, const View& total) {
    builder_.emit({.kind = OpKind::Add, .operands = {in, total}, .stream = stream});
  };
  reduce_scatter(builder_, whole);
  const View own = whole.share(gradient.home.parts);
  if (gradient.home.arena == Arena::Device) {
    add(own, gradient.buffer);
    return;
  }
  const View first = gradient.buffer.piece(0, 1, std::min(own.cols, store_.piece()));
  const View arriving = buffer_like(builder_, first, Arena::Host);
  const View from_disk =
      gradient.home.arena == Arena::Disk ? buffer_like(builder_, first, Arena::Host) : View{};
  for_pieces(own.cols, first.cols, [&](const auto& piece) {
    const View home = piece(gradient.buffer);
    const View in = arriving.piece(0, 1, home.cols);
    const View total = from_disk ? from_disk.piece(0, 1, home.cols) : home;
    copy(builder_, piece(own), in, stream);
    copy(builder_, home, total, stream);
    add(in, total);
    copy(builder_, total, home, stream);
  });
}

}  // namespace trimtab
