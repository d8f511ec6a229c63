#include "checkpoint/unchanged.h"

#include <algorithm>
#include <numeric>

namespace trimtab {

int64_t bytes_of(const std::vector<UnchangedTensor>& tensors) {
  int64_t bytes = 0;
  for (const UnchangedTensor& tensor : tensors) bytes += tensor.entry.bytes;
  return bytes;
}

void write_unchanged(const std::string& path, std::vector<UnchangedTensor> tensors) {
  constexpr int64_t kPiece = int64_t{256} * 1024;
  // In this order each starts at a multiple of its elements' size, whatever their dtype.
  std::ranges::stable_sort(tensors, std::greater{}, [](const UnchangedTensor& tensor) {
    return std::gcd(tensor.entry.bytes, int64_t{8});
  });
  std::vector<std::pair<std::string, TensorEntry>> entries;
  entries.reserve(tensors.size());
  for (const UnchangedTensor& tensor : tensors) entries.emplace_back(tensor.name, tensor.entry);
  const SafetensorsLayout layout = lay_out(entries);
  const File file = File::create(path);
  file.write(0, layout.header.data(), std::ssize(layout.header));
  std::vector<std::byte> piece(kPiece);
  for (std::size_t i = 0; i < tensors.size(); ++i) {
    const TensorEntry& entry = tensors[i].entry;
    for (int64_t done = 0; done < entry.bytes; done += kPiece) {
      const int64_t count = std::min(kPiece, entry.bytes - done);
      tensors[i].file->read(entry.offset + done, piece.data(), count);
      file.write_through(layout.offsets[i] + done, piece.data(), count);
    }
  }
  file.sync();
}

}  // namespace trimtab
