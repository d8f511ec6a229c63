#include "checkpoint/shard.h"

#include <algorithm>
#include <charconv>
#include <iomanip>

#include "core/checksum.h"
#include "core/text.h"
#include "trimtab/error.h"

namespace trimtab {
namespace {

constexpr const char* kTable = "checksums";

int64_t chunks_of(const Piece& piece, int64_t chunk_bytes) {
  return ceil_div(piece.range.count * size_of(DType::F32), chunk_bytes);
}

std::string name_of(const Piece& piece) {
  const auto [first, count, strip] = piece.range;
  return cat(piece.state, "@", first, strip ? cat(":", strip.first_col, "+", strip.cols) : "");
}

/// The inverse of that; none if it is no such name.
std::optional<Piece> piece_named(const std::string& name, int64_t count) {
  const std::size_t at = name.rfind('@');
  if (at == std::string::npos) return {};
  Piece piece{name.substr(0, at), {.count = count}};
  const char* next = name.data() + at;
  const char* end = name.data() + name.size();
  for (int64_t* number :
       {&piece.range.first, &piece.range.strip.first_col, &piece.range.strip.cols}) {
    if (next != end) next = std::from_chars(next + 1, end, *number).ptr;
    if (*number < 0) return {};
  }
  if (name_of(piece) != name) return {};
  return piece;
}

}  // namespace

std::string state_name(std::string_view slot, const std::string& tensor) {
  return cat(slot, "/", tensor);
}

std::string slot_of(const std::string& state) { return state.substr(0, state.find('/')); }

std::string shard_name(int rank, int ranks) {
  return cat(std::setfill('0'), "state-", std::setw(5), rank, "-of-", std::setw(5), ranks,
             ".safetensors");
}

ShardWriter::ShardWriter(const std::string& path, const std::vector<Piece>& pieces,
                         int64_t chunk_bytes)
    : file_(File::create(path)) {
  std::vector<TensorSpec> tensors;
  int64_t chunks = 0;
  for (const Piece& piece : pieces) {
    tensors.push_back({name_of(piece), {piece.range.count}, DType::F32});
    chunks += chunks_of(piece, chunk_bytes);
  }
  tensors.push_back({kTable, {chunks}, DType::I64});
  const SafetensorsLayout layout = lay_out(tensors);
  position_ = std::ssize(layout.header);
  table_offset_ = layout.offsets.back();
  checksums_.reserve(static_cast<std::size_t>(chunks));
  file_.write(0, layout.header.data(), position_);
}

void ShardWriter::append(const void* data, int64_t bytes) {
  checksums_.push_back(checksum(data, bytes));
  file_.write_through(position_, data, bytes);
  position_ += bytes;
}

void ShardWriter::finish() const {
  if (position_ != table_offset_) throw InvalidProgram("a shard was not written as it was listed");
  file_.write(table_offset_, checksums_.data(), std::ssize(checksums_) * size_of(DType::I64));
  file_.sync();
}

ShardIndex read_shard_index(const std::string& path, int64_t chunk_bytes) {
  const SafetensorsReader reader(path);
  const auto reject = [&] {
    throw InputError(cat(path, " is damaged: it is not a shard of a checkpoint"));
  };
  ShardIndex index;
  for (const auto& [name, entry] : reader.tensors()) {
    if (name == kTable) continue;
    const bool flat = entry.dtype == DType::F32 && entry.shape.size() == 1;
    if (const auto piece = flat ? piece_named(name, entry.shape.front()) : std::nullopt) {
      index.pieces.push_back({*piece, entry.offset});
    } else {
      reject();
    }
  }
  std::ranges::sort(index.pieces, {}, &ShardIndex::Stored::offset);
  int64_t chunks = 0;
  for (ShardIndex::Stored& piece : index.pieces) {
    piece.first_chunk = static_cast<std::size_t>(chunks);
    chunks += chunks_of(piece, chunk_bytes);
  }

  const File& file = reader.file();
  const auto table = reader.tensors().find(kTable);
  const int64_t table_bytes = chunks * size_of(DType::I64);
  if (table == reader.tensors().end() || table->second.offset + table_bytes != file.size())
    reject();
  index.checksums.resize(static_cast<std::size_t>(chunks));
  file.read(table->second.offset, index.checksums.data(), table_bytes);
  index.seal = hex(
      checksum(file, table->second.offset, table_bytes, checksum(file, 0, reader.data_start())));
  return index;
}

}  // namespace trimtab
