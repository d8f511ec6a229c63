#pragma once

// The ops that move state between arenas and ranks.

#include "program/builder.h"

namespace trimtab {

/// A buffer of the current segment in `medium`, shaped and filed like `like`.
View buffer_like(Builder& builder, const View& like, Arena medium);

/// `home` itself if it lies in `medium`, and otherwise a buffer there to stand in for it.
View stand_in(Builder& builder, const View& home, Arena medium);

/// As `stand_in`, with the values prefetched.
View fetch(Builder& builder, const View& home, Arena medium);

/// Copies, unless the two are the same. Between a GPU and a disk, both go by way of host memory.
void copy(Builder& builder, const View& from, const View& to, Stream stream);
void prefetch(Builder& builder, const View& from, const View& to, Stream stream);

/// In place. Where the axis has one rank they emit nothing.
void all_gather(Builder& builder, const View& whole, Axis axis);
void reduce_scatter(Builder& builder, const View& whole, Axis axis);

/// Cuts a piece from a flat view.
struct Cutter {
  int64_t first;
  int64_t count;

  View operator()(const View& flat) const { return flat.piece(first, 1, count); }
};

/// Calls `body` for each piece of at most `limit` among `size` elements.
template <class Body>
void for_pieces(int64_t size, int64_t limit, const Body& body) {
  for (int64_t first = 0; first < size; first += limit)
    body(Cutter{first, std::min(limit, size - first)});
}

}  // namespace trimtab
