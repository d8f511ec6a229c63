#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "core/dtype.h"
#include "core/file.h"

namespace trimtab {

inline constexpr std::int32_t kNoLabel = -100;

/// Tokenised rows in a file, of which only an index stays in memory.
///
/// A row is native int32s: its length n, n token ids, and n labels. Labels are unshifted, as in
/// Transformers: position t is trained to predict label t + 1, unless that is kNoLabel.
class RowFile {
 public:
  /// Reads the file through once, and refuses an id or label outside the vocabulary.
  RowFile(const std::string& path, int64_t vocabulary);

  [[nodiscard]] int64_t size() const { return std::ssize(index_); }
  [[nodiscard]] int64_t longest() const { return longest_; }
  [[nodiscard]] int64_t length(int64_t row) const { return entry(row).length; }
  [[nodiscard]] int64_t supervised(int64_t row) const { return entry(row).supervised; }
  /// Replaces `values` by the row's ids, followed by its labels.
  void read(int64_t row, std::vector<std::int32_t>& values) const;

 private:
  struct Entry {
    int64_t offset;
    std::int32_t length;
    std::int32_t supervised;
  };

  [[nodiscard]] const Entry& entry(int64_t row) const {
    return index_[static_cast<std::size_t>(row)];
  }

  File file_;
  std::vector<Entry> index_;
  int64_t longest_ = 0;
};

}  // namespace trimtab
