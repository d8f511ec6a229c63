#include "data/row_file.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "core/text.h"
#include "trimtab/error.h"

namespace trimtab {
namespace {

constexpr int64_t kWord = sizeof(std::int32_t);

using Words = std::vector<std::int32_t>;

/// Each sequence keeps at least its last token.
std::int32_t shared_prefix(const std::array<Words, 2>& pair) {
  const std::array lengths{pair[0].size() / 2, pair[1].size() / 2};
  std::size_t t = 0;
  while (t + 1 < std::min(lengths[0], lengths[1]) && pair[0][t] == pair[1][t] &&
         pair[0][lengths[0] + t + 1] == kNoLabel && pair[1][lengths[1] + t + 1] == kNoLabel)
    ++t;
  return static_cast<std::int32_t>(t);
}

}  // namespace

RowFile::RowFile(const std::string& path, int64_t vocabulary, const ObjectiveSettings& objective,
                 int64_t shares_up_to)
    : file_(File::open(path)),
      of_pairs_(objective.of_pairs()),
      scored_(objective.kind == ObjectiveKind::Reward),
      stored_(of_pairs_ || objective.estimates_kl() ? 2 : 1) {
  const int64_t end = file_.size();
  std::array<Words, 2> words;
  for (int64_t offset = 0; offset < end;) {
    for (int i = 0; i < stored_; ++i)
      offset = add_sequence(offset, end, vocabulary, words[index_of(i)]);
    if (objective.kind != ObjectiveKind::Sft) {
      file_.read(offset, &marks_.emplace_back(), kWord);
      offset += kWord;
    }
    const int64_t row = size_++;
    const int64_t longer = std::max(length(row, 0), length(row, stored_ - 1));
    if (of_pairs_) shared_.push_back(longer > shares_up_to ? 0 : shared_prefix(words));
    longest_sequence_ = std::max(longest_sequence_, longer);
    longest_ = std::max({longest_, longer, length(row)});
  }
  if (objective.has_reference()) reference_.assign(2 * index_of(size_), NAN);
}

int64_t RowFile::add_sequence(int64_t offset, int64_t end, int64_t vocabulary, Words& values) {
  std::int32_t length = 0;
  file_.read(offset, &length, kWord);
  offset += kWord;
  if (length < 1 || offset + 2 * kWord * length > end)
    throw InputError(cat(file_.path(), ": row ", size_, " has the impossible length ", length));
  values.resize(2 * index_of(length));
  file_.read(offset, values.data(), std::ssize(values) * kWord);
  const auto outside = [&](std::int32_t id) { return id < 0 || id >= vocabulary; };
  const auto labels = values.begin() + length;
  if (std::any_of(values.begin(), labels, outside) ||
      std::any_of(labels, values.end(),
                  [&](std::int32_t id) { return id != kNoLabel && outside(id); })) {
    throw InputError(
        cat(file_.path(), ": row ", size_, " has a token outside the vocabulary of ", vocabulary));
  }
  const auto unlabelled = static_cast<std::int32_t>(std::count(labels + 1, values.end(), kNoLabel));
  index_.push_back({offset, length, scored_ ? 1 : length - 1 - unlabelled});
  return offset + 2 * kWord * length;
}

void RowFile::read(int64_t row, int which, Words& values) const {
  values.resize(2 * index_of(length(row, which)));
  file_.read(entry(row, which).offset, values.data(), std::ssize(values) * kWord);
}

void RowFile::read(int64_t row, int which, int64_t first, int64_t count, Words& values) const {
  const Entry& own = entry(row, which);
  const int64_t stored = std::clamp<int64_t>(own.length - first, 0, count);
  values.assign(index_of(count), 0);
  values.resize(2 * index_of(count), kNoLabel);
  file_.read(own.offset + first * kWord, values.data(), stored * kWord);
  file_.read(own.offset + (own.length + first) * kWord, values.data() + count, stored * kWord);
}

}  // namespace trimtab
