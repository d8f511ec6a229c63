#include "data/micro_batch.h"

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

void MicroBatch::fill(const RowFile& file, const RowList& rows, RandomKey step_key) {
  for (auto& array : arrays_) array.clear();
  int64_t token = 0;
  for (const int64_t row : rows) {
    file.read(row, row_);
    const int64_t length = file.length(row);
    const std::int32_t* ids = row_.data();
    const std::int32_t* labels = ids + length;
    const RandomKey row_key = step_key.with(row);
    for (int64_t position = 0; position < length; ++position, ++token) {
      const RandomKey key = row_key.with(position);
      append(Input::Ids, ids[position]);
      append(Input::Positions, position);
      append(Input::Keys, key);
      if (position + 1 == length || labels[position + 1] == kNoLabel) continue;
      append(Input::SupervisedIndex, token);
      append(Input::SupervisedKeys, key);
      append(Input::Labels, labels[position + 1]);
    }
    append(Input::RowEnds, token);
  }
  while (token % multiple_ != 0) {
    append(Input::Ids, 0);
    append(Input::Positions, 0);
    append(Input::Keys, step_key);
    append(Input::RowEnds, ++token);
  }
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
