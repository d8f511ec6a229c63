#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "core/dtype.h"
#include "core/file.h"
#include "model/objective_settings.h"

namespace trimtab {

inline constexpr std::int32_t kNoLabel = -100;

/// Tokenised rows in a file, of which only an index stays in memory.
///
/// A sequence is native int32s: its length n, n token ids, and n labels. Labels are unshifted, as
/// in Transformers: position t is trained to predict label t + 1, unless that is kNoLabel. A row
/// has what its objective needs, and for all but the first a float32 mark follows.
///
/// | objective | sequences                                                 | mark         |
/// |-----------|-----------------------------------------------------------|--------------|
/// | sft       | one                                                       |              |
/// | dpo       | the chosen and the rejected                               | 0            |
/// | kto       | one, and for the KL term its prompt with another's answer | 1 if desired |
/// | reward    | the chosen and the rejected, scored at their last token   | the margin   |
class RowFile {
 public:
  /// Reads the file through once, and refuses an id or label outside the vocabulary. The sequences
  /// of a pair share no prefix if either is longer than `shares_up_to`.
  RowFile(const std::string& path, int64_t vocabulary, const ObjectiveSettings& objective = {},
          int64_t shares_up_to = INT64_MAX);

  [[nodiscard]] int64_t size() const { return size_; }
  /// The number under which a row's KL sequence runs, as a row of its own beyond `size`.
  [[nodiscard]] int64_t kl_row(int64_t row) const { return size_ + row; }
  /// Those of a row that run together.
  [[nodiscard]] int sequences() const { return of_pairs_ ? 2 : 1; }
  [[nodiscard]] bool is_scored() const { return scored_; }

  /// The first tokens of a pair, which are the same in both sequences and supervised in neither.
  [[nodiscard]] int64_t shared(int64_t row) const { return of_pairs_ ? shared_[index_of(row)] : 0; }
  /// Those count once.
  [[nodiscard]] int64_t length(int64_t row) const {
    return length(row, 0) + (of_pairs_ ? length(row, 1) - shared(row) : 0);
  }
  [[nodiscard]] int64_t supervised(int64_t row) const {
    return supervised(row, 0) + (of_pairs_ ? supervised(row, 1) : 0);
  }
  [[nodiscard]] int64_t longest() const { return longest_; }
  [[nodiscard]] int64_t longest_sequence() const { return longest_sequence_; }

  // Of one of a row's sequences.
  [[nodiscard]] int64_t length(int64_t row, int which) const { return entry(row, which).length; }
  [[nodiscard]] int64_t supervised(int64_t row, int which) const {
    return entry(row, which).supervised;
  }
  /// Replaces `values` by the ids, followed by the labels.
  void read(int64_t row, int which, std::vector<std::int32_t>& values) const;

  /// The same for `count` of them from `first`, past the sequence's end with zeros that have no
  /// label.
  void read(int64_t row, int which, int64_t first, int64_t count,
            std::vector<std::int32_t>& values) const;

  [[nodiscard]] float mark(int64_t row) const { return marks_[index_of(row)]; }
  /// Two for each row, if the objective has a reference: its log-probabilities of the row's
  /// sequences. They are NaN until they are known.
  [[nodiscard]] std::span<double> reference() { return reference_; }
  [[nodiscard]] std::span<const double> reference() const { return reference_; }

 private:
  struct Entry {
    int64_t offset;
    std::int32_t length;
    std::int32_t supervised;
  };

  [[nodiscard]] const Entry& entry(int64_t row, int which) const {
    return index_[index_of(row < size_ ? row * stored_ + which : (row - size_) * stored_ + 1)];
  }
  /// Returns where the next one starts.
  int64_t add_sequence(int64_t offset, int64_t end, int64_t vocabulary,
                       std::vector<std::int32_t>& values);

  File file_;
  bool of_pairs_;
  bool scored_;
  int stored_;  ///< The sequences of a row in the file.
  int64_t size_ = 0;
  std::vector<Entry> index_;
  std::vector<std::int32_t> shared_;
  std::vector<float> marks_;
  std::vector<double> reference_;
  int64_t longest_ = 0;
  int64_t longest_sequence_ = 0;
};

}  // namespace trimtab
