#include "compile/transfers.h"

namespace trimtab {

View buffer_like(Builder& builder, const View& like, Arena medium) {
  const Buffer& model = builder.program().buffer(like.buffer);
  return builder.add_buffer({.name = model.name + (medium == Arena::Device ? "@device" : "@host"),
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
  if (view != home)
    builder.prefetch({.kind = OpKind::Copy, .operands = {home, view}, .stream = Stream::Copy});
  return view;
}

void copy(Builder& builder, const View& from, const View& to, Stream stream) {
  if (from != to) builder.emit({.kind = OpKind::Copy, .operands = {from, to}, .stream = stream});
}

void all_gather(Builder& builder, const View& whole) {
  builder.communicate(OpKind::AllGather, {whole.share(builder.program().mesh.data_ranks()), whole});
}

void reduce_scatter(Builder& builder, const View& whole) {
  builder.communicate(OpKind::ReduceScatter,
                      {whole, whole.share(builder.program().mesh.data_ranks())});
}

}  // namespace trimtab
