#include "compile/transfers.h"

#include "ops/kinds/collectives.h"
#include "ops/kinds/copy.h"

namespace trimtab {

View buffer_like(Builder& builder, const View& like, Arena medium) {
  const Buffer& model = builder.program().buffer(like.buffer);
  const char* offloaded = medium == Arena::Host ? "@host" : "@disk";
  return builder.add_buffer({.name = model.name + (medium == Arena::Device ? "@device" : offloaded),
                             .dtype = like.dtype,
                             .rows = like.rows,
                             .width = like.cols,
                             .purpose = model.purpose,
                             .arena = medium});
}

View stand_in(Builder& builder, const View& home, Arena medium) {
  return builder.program().medium(home) == medium ? home : buffer_like(builder, home, medium);
}

View fetch(Builder& builder, const View& home, Arena medium) {
  const View view = stand_in(builder, home, medium);
  prefetch(builder, home, view, Stream::Copy);
  return view;
}

namespace {

std::vector<Op> copies(Builder& builder, const View& from, const View& to, Stream stream) {
  if (from == to) return {};
  const auto hop = [&](const View& in, const View& out) {
    return make_op<ops::Copy>({.in = in, .out = out}, {}, {.stream = stream});
  };
  const Program& program = builder.program();
  const auto media = std::minmax({program.medium(from), program.medium(to)});
  if (program.host_reaches_device() || media != std::pair(Arena::Device, Arena::Disk))
    return {hop(from, to)};
  const View between = buffer_like(builder, from, Arena::Host);
  return {hop(from, between), hop(between, to)};
}

}  // namespace

void copy(Builder& builder, const View& from, const View& to, Stream stream) {
  for (Op& op : copies(builder, from, to, stream)) builder.emit(std::move(op));
}

void prefetch(Builder& builder, const View& from, const View& to, Stream stream) {
  for (Op& op : copies(builder, from, to, stream)) builder.prefetch(std::move(op));
}

void all_gather(Builder& builder, const View& whole, Axis axis) {
  if (const int ranks = builder.program().mesh.size(axis); ranks > 1)
    builder.communicate<ops::AllGather>({.part = whole.share(ranks, axis), .whole = whole});
}

void reduce_scatter(Builder& builder, const View& whole, Axis axis) {
  if (const int ranks = builder.program().mesh.size(axis); ranks > 1)
    builder.communicate<ops::ReduceScatter>({.whole = whole, .part = whole.share(ranks, axis)});
}

}  // namespace trimtab
