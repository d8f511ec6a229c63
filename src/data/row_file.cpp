#include "data/row_file.h"

#include <algorithm>

#include "core/text.h"
#include "trimtab/error.h"

namespace trimtab {
namespace {

constexpr int64_t kWord = sizeof(std::int32_t);

}  // namespace

RowFile::RowFile(const std::string& path, int64_t vocabulary) : file_(File::open(path)) {
  const int64_t end = file_.size();
  const auto outside = [&](std::int32_t id) { return id < 0 || id >= vocabulary; };
  std::vector<std::int32_t> values;
  for (int64_t offset = 0; offset < end;) {
    std::int32_t length = 0;
    file_.read(offset, &length, kWord);
    offset += kWord;
    if (length < 1 || offset + 2 * kWord * length > end) {
      throw InputError(cat(path, ": row ", size(), " has the impossible length ", length));
    }
    index_.push_back({offset, length, 0});
    read(size() - 1, values);
    const auto labels = values.begin() + length;
    if (std::any_of(values.begin(), labels, outside) ||
        std::any_of(labels, values.end(),
                    [&](std::int32_t id) { return id != kNoLabel && outside(id); })) {
      throw InputError(
          cat(path, ": row ", size() - 1, " has a token outside the vocabulary of ", vocabulary));
    }
    index_.back().supervised =
        length - 1 - static_cast<std::int32_t>(std::count(labels + 1, values.end(), kNoLabel));
    longest_ = std::max<int64_t>(longest_, length);
    offset += 2 * kWord * length;
  }
}

void RowFile::read(int64_t row, std::vector<std::int32_t>& values) const {
  values.resize(2 * static_cast<std::size_t>(length(row)));
  file_.read(entry(row).offset, values.data(), std::ssize(values) * kWord);
}

}  // namespace trimtab
