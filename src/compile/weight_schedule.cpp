#include "compile/weight_schedule.h"

#include <algorithm>
#include <utility>

#include "compile/transfers.h"
#include "ops/kinds/add.h"
#include "ops/kinds/collectives.h"
#include "ops/kinds/dequantize.h"
#include "ops/kinds/zero.h"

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

View WeightSchedule::weights_of(const Fused& parameters) {
  const Stored& stored = store_.groups()[store_.group_of(parameters.front())].weights;
  View& whole = present(parameters.front()).weights;
  if (!whole) whole = stored.home.resident() ? stored.buffer : gather(stored);
  return whole;
}

View WeightSchedule::value(const Fused& parameters) {
  if (parameters.empty()) return {};
  const View whole = weights_of(parameters);
  return whole.dtype == DType::I32 ? dequantize(parameters, whole)
                                   : store_.within(parameters, whole);
}

std::vector<PackedMatrix> WeightSchedule::packed(const Fused& parameters) {
  const View whole = weights_of(parameters);
  if (whole.dtype != DType::I32 || ops::is_aten(builder_.program().target)) return {};
  std::vector<PackedMatrix> matrices;
  for (const ParameterId id : parameters) {
    const Parameter& parameter = model_.parameter(id);
    matrices.push_back({store_.within({id}, whole), parameter.packed.value_or(PackedLayout{}),
                        parameter.rows.size});
  }
  return matrices;
}

View WeightSchedule::stored(ParameterId parameter) {
  return store_.within({parameter}, weights_of({parameter}));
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
    Op op = make_op<ops::Dequantize>({.packed = store_.within({id}, words), .out = out},
                                     parameter.packed.value_or(PackedLayout{}));
    if (decoded_) {
      op.stream = Stream::Copy;
      builder_.emit_before_reader(decoded_.buffer, std::move(op));
    } else {
      builder_.emit(std::move(op));
    }
    done += out.span();
  }
  if (decodes_ahead_) decoded_ = all;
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
    builder_.emit<ops::Zero>({.out = whole});
  }
  return store_.within(parameters, whole);
}

void WeightSchedule::end_layer() {
  const std::vector<Arrival> arrived = std::exchange(arrivals_, {});
  while (!present_.empty()) let_go(present_.begin()->first);
  slice_.reset();
  decoded_ = {};
  builder_.end_stretch();
  for (const auto& [part, gradient] : arrived) add_on_host(part, *gradient, Stream::Copy);
}

View WeightSchedule::whole_buffer(const Stored& stored) {
  const View shape = stored.buffer.piece(0, 1, stored.buffer.cols * stored.home.parts);
  return buffer_like(builder_, shape, Arena::Device);
}

View WeightSchedule::gather(const Stored& weights) {
  const View whole = whole_buffer(weights);
  const View own = whole.share(weights.home.parts, weights.axis);
  const Stream stream = stream_for(weights);
  prefetch(builder_, weights.buffer, own, stream);
  if (own != whole)
    builder_.prefetch(
        make_op<ops::AllGather>({.part = own, .whole = whole}, {}, {.stream = stream}));
  return whole;
}

void WeightSchedule::let_go(std::size_t group) {
  const View gradient = present_.extract(group).mapped().gradient;
  if (gradient) send_home(gradient, store_.groups()[group]);
}

void WeightSchedule::send_home(const View& whole, const ParameterGroup& group) {
  const Stored& gradient = group.gradient;
  reduce_scatter(builder_, whole, gradient.axis);
  const View own = whole.share(gradient.home.parts, gradient.axis);
  // Beside a GPU, the host's sums keep off the stream that brings the weights.
  const bool on_gpu = !builder_.program().host_reaches_device();
  const Stream stream = on_gpu ? Stream::Communication : stream_for(gradient);
  if (gradient.home.arena == Arena::Device) {
    builder_.emit<ops::Add>({.in = own, .total = gradient.buffer}, {}, {.stream = stream});
  } else if (on_gpu && stream_for(group.weights) == stream &&
             std::ranges::count(model_.layers, group.block, &DecoderLayer::block) > 0) {
    // Only compute orders two streams. A layer later it has waited for this copy in any case.
    const View part = buffer_like(builder_, own, Arena::Host);
    copy(builder_, own, part, stream);
    arrivals_.push_back({part, &gradient});
  } else {
    add_on_host(own, gradient, stream);
  }
}

void WeightSchedule::add_on_host(const View& part, const Stored& gradient, Stream stream) {
  const View first = gradient.buffer.piece(0, 1, std::min(part.cols, store_.piece()));
  const auto staging = [&](const View& view) {
    const bool on_host = builder_.program().medium(view) == Arena::Host;
    return on_host ? View{} : buffer_like(builder_, first, Arena::Host);
  };
  const View from_device = staging(part);
  const View from_disk = staging(gradient.buffer);
  for_pieces(part.cols, first.cols, [&](const auto& piece) {
    const View home = piece(gradient.buffer);
    const View in = from_device ? from_device.piece(0, 1, home.cols) : piece(part);
    const View total = from_disk ? from_disk.piece(0, 1, home.cols) : home;
    copy(builder_, piece(part), in, stream);
    copy(builder_, home, total, stream);
    builder_.emit<ops::Add>({.in = in, .total = total}, {}, {.stream = stream});
    copy(builder_, total, home, stream);
  });
}

}  // namespace trimtab
