#include "data/micro_batch.h"

#include <bit>

namespace trimtab {

MicroBatch::MicroBatch(int64_t capacity, int64_t multiple) : multiple_(multiple) {
  const auto words = 2 * static_cast<std::size_t>(round_up(capacity, multiple));
  for (auto& array : arrays_) array.reserve(words);
  row_.reserve(words);
}

void MicroBatch::append(Input input, int64_t value) {
  arrays_[static_cast<std::size_t>(input)].push_back(static_cast<std::int32_t>(value));
}

void MicroBatch::append(Input input, RandomKey key) {
  append(input, static_cast<std::uint32_t>(key.bits()));
  append(input, static_cast<std::uint32_t>(key.bits() >> 32U));
}

void MicroBatch::append_token(std::int32_t id, int64_t position, int64_t length, RandomKey key) {
  append(Input::Places, count(Input::Sources));
  append(Input::Sources, count(Input::Ids));
  append(Input::SequencePositions, position);
  append(Input::Ids, id);
  append(Input::Positions, position);
  append(Input::Lengths, length);
  append(Input::Keys, key);
}

void MicroBatch::end_row() {
  append(Input::RowEnds, count(Input::Ids));
  append(Input::SequenceEnds, count(Input::Sources));
}

void MicroBatch::append_sequence(const RowFile& file, int64_t row, int which, RandomKey row_key) {
  file.read(row, which, row_);
  const int64_t length = file.length(row, which);
  const std::int32_t* ids = row_.data();
  const std::int32_t* labels = ids + length;
  const int64_t shared = which == 0 ? 0 : file.shared(row);
  const int64_t earlier = which == 0 ? 0 : file.length(row, 0);
  for (int64_t position = 0; position < shared; ++position) {
    append(Input::Sources, count(Input::Ids) - earlier + position);
    append(Input::SequencePositions, position);
  }
  for (int64_t position = shared; position < length; ++position) {
    const RandomKey key = row_key.with(earlier + position);
    const bool last = position + 1 == length;
    if (file.is_scored() ? last : !last && labels[position + 1] != kNoLabel) {
      append(Input::SupervisedIndex, count(Input::Ids));
      append(Input::SupervisedKeys, key);
      append(Input::Labels, last ? 0 : labels[position + 1]);
    }
    append_token(ids[position], position, length, key);
  }
  end_row();
}

void MicroBatch::fill(const RowFile& file, const RowList& rows, RandomKey step_key) {
  for (auto& array : arrays_) array.clear();
  for (const int64_t row : rows) {
    for (int which = 0; which < file.sequences(); ++which)
      append_sequence(file, row, which, step_key.with(row));
  }
  while (count(Input::Ids) % multiple_ != 0) {
    append_token(0, 0, 1, step_key);
    end_row();
  }
}

void MicroBatch::fill(const std::vector<Continuation>& parts, CacheSize cache) {
  for (auto& array : arrays_) array.clear();
  const auto add = [&](const Continuation& part, int64_t start) {
    const int64_t end = part.first + part.count;
    for (int64_t position = 0; position < end; ++position) append(Input::Sources, start + position);
    for (int64_t position = part.first; position < end; ++position) {
      append(Input::Ids, part.sequence[index_of(position)]);
      append(Input::Positions, position);
      append(Input::Lengths, std::ssize(part.sequence));
      append(Input::Slots, part.slot);
      append(Input::Places, start + position);
    }
    end_row();
  };
  for (const Continuation& part : parts) {
    add(part, part.slot * cache.length);
    if (part.first + part.count == std::ssize(part.sequence))
      append(Input::SupervisedIndex, count(Input::Ids) - 1);
  }
  constexpr std::array<std::int32_t, 1> kPadding{};
  while (count(Input::Ids) % multiple_ != 0) add({-1, kPadding, 0, 1}, cache.slots * cache.length);
}

void MicroBatch::fill(const RowFile& file, const Tile& tile, RandomKey step_key) {
  for (auto& array : arrays_) array.clear();
  const int64_t row = tile.row.value_or(0);
  const int64_t length = tile.row ? file.length(row, tile.which) : 0;
  file.read(row, tile.which, tile.first, tile.size + 1, row_);
  const std::int32_t* next_labels = row_.data() + tile.size + 2;
  // A pair's second sequence has the keys and lengths that it would have beside the first.
  const int64_t shared = tile.which == 0 ? length : file.shared(row);
  for (int64_t i = 0, position = tile.first; i < tile.size; ++i, ++position) {
    const RandomKey key =
        step_key.with(row).with(position + (position < shared ? 0 : file.length(row, 0)));
    const bool last = position + 1 == length;
    if (file.is_scored() ? last : position + 1 < length && next_labels[i] != kNoLabel) {
      append(Input::SupervisedIndex, i);
      append(Input::SupervisedKeys, key);
      append(Input::Labels, last ? 0 : next_labels[i]);
    }
    append(Input::Ids, row_[index_of(i)]);
    append(Input::Positions, position);
    append(Input::Lengths, position < shared ? file.length(row, 0) : std::max<int64_t>(length, 1));
    append(Input::Keys, key);
    append(Input::Shares, std::bit_cast<std::int32_t>(position < length ? tile.share : 0));
  }
  for (int64_t i = -tile.halo; i < tile.round_size; ++i) {
    append(Input::ExtendedPositions, std::clamp<int64_t>(tile.round_start + i, 0, tile.halo + i));
    if (i >= 0) append(Input::SequencePositions, tile.round_start + i);
  }
  append(Input::RowEnds, tile.size);
  append(Input::SequenceEnds, tile.round_size);
  append(Input::KeyEnds, tile.first + tile.size);
  append(Input::WindowEnds, tile.first + tile.size - tile.window_start);
}

std::vector<RowList> split_into_micro_batches(const RowFile& file, const RowList& rows,
                                              int64_t capacity) {
  std::vector<int64_t> lengths;
  lengths.reserve(rows.size());
  for (const int64_t row : rows) lengths.push_back(file.length(row));
  std::vector<RowList> batches = pack(lengths, capacity);
  for (RowList& batch : batches) {
    for (int64_t& position : batch) position = rows[static_cast<std::size_t>(position)];
  }
  return batches;
}

}  // namespace trimtab
