#include "checkpoint/checkpoint.h"

#include <algorithm>
#include <filesystem>
#include <numeric>
#include <set>

#include "core/checksum.h"
#include "core/text.h"
#include "trimtab/error.h"

namespace trimtab {
namespace {

namespace fs = std::filesystem;

constexpr int64_t kFloat = size_of(DType::F32);

std::string checksum_of(const std::string& path) {
  const File file = File::open(path);
  return hex(checksum(file, 0, file.size()));
}

int64_t width_of(const std::vector<int64_t>& shape) { return shape.empty() ? 1 : shape.back(); }

}  // namespace

Checkpoint::Checkpoint(std::string folder)
    : folder_(std::move(folder)), manifest_(read_manifest(cat(folder_, "/", kManifestName))) {
  for (const auto* files : {&manifest_.shards, &manifest_.documents}) {
    for (const ListedFile& file : *files) {
      std::error_code error;
      const auto bytes = static_cast<int64_t>(fs::file_size(path_of(file), error));
      if (error) throw DamagedCheckpoint(cat(path_of(file), " is missing"));
      if (bytes != file.bytes) {
        throw DamagedCheckpoint(cat(path_of(file),
                                    bytes < file.bytes ? " is truncated" : " was altered",
                                    ": it has ", bytes, " bytes, not ", file.bytes));
      }
    }
  }
  for (const ListedFile& shard : manifest_.shards) add_shard(shard);
  check_complete();
}

std::string Checkpoint::path_of(const ListedFile& file) const {
  return cat(folder_, "/", file.name);
}

void Checkpoint::add_shard(const ListedFile& shard) {
  ShardIndex index =
      as_damage([&] { return read_shard_index(path_of(shard), manifest_.chunk_bytes); });
  if (index.seal != shard.checksum)
    throw DamagedCheckpoint(cat(path_of(shard), " was altered: its header fails its checksum"));
  for (const ShardIndex::Stored& piece : index.pieces) {
    const Place place{piece.range.count, checksums_.size(), piece.offset, piece.first_chunk};
    if (!places_[piece.state][piece.range.strip].emplace(piece.range.first, place).second)
      throw DamagedCheckpoint(cat(path_of(shard), " repeats a piece of ", piece.state));
    slots_.insert(slot_of(piece.state));
  }
  checksums_.push_back(std::move(index.checksums));
}

void Checkpoint::check_complete() const {
  for (const auto& [tensor, shape] : manifest_.tensors) {
    const int64_t width = width_of(shape);
    const int64_t rows =
        std::reduce(shape.begin(), shape.end(), int64_t{1}, std::multiplies{}) / width;
    for (const std::string& slot : slots_) {
      const auto require = [&](bool holds) {
        if (!holds) {
          throw DamagedCheckpoint(
              cat("the shards of ", folder_, " do not make up ", state_name(slot, tensor)));
        }
      };
      const auto found = places_.find(state_name(slot, tensor));
      require(found != places_.end());
      int64_t covered = 0;
      for (const auto& [strip, places] : found->second) {
        const int64_t cols = strip.cols_of(width);
        require(strip.first_col == covered && cols <= width - covered);
        covered += cols;
        int64_t reached = 0;
        for (const auto& [first, place] : places) {
          require(first == reached);
          reached += place.count;
        }
        require(reached == rows * cols);
      }
      require(covered == width);
    }
  }
}

void Checkpoint::verify_documents() const {
  for (const ListedFile& file : manifest_.documents) {
    if (as_damage([&] { return checksum_of(path_of(file)); }) != file.checksum)
      throw DamagedCheckpoint(cat(path_of(file), " was altered: it fails its checksum"));
  }
}

void Checkpoint::require(const std::string& tensor, const std::vector<int64_t>& shape) const {
  const auto found = manifest_.tensors.find(tensor);
  if (found == manifest_.tensors.end() || found->second != shape) {
    throw InputError(
        cat(folder_, " has no ", tensor, " of this job's shape; it belongs to another model"));
  }
}

void Checkpoint::require_slot(const std::string& slot) const {
  if (!slots_.contains(slot))
    throw DamagedCheckpoint(cat("the shards of ", folder_, " do not hold the optimizer's ", slot));
}

void Checkpoint::read(std::string_view slot, const std::string& tensor, const Range& range,
                      float* out) const {
  const int64_t width = width_of(manifest_.tensors.at(tensor));
  // A strip at a time, so that consecutive rows come from the chunk that is held.
  for (const auto& [strip, places] : places_.at(state_name(slot, tensor))) {
    if (strip == range.strip) {
      read_strip(places, range.first, range.count, out);
      continue;
    }
    const int64_t cols = strip.cols_of(width);
    range.for_rows(width, [&](int64_t row, int64_t col, int64_t done, int64_t count) {
      const int64_t from = std::max(col, strip.first_col);
      const int64_t to = std::min(col + count, strip.first_col + cols);
      if (from < to)
        read_strip(places, row * cols + from - strip.first_col, to - from, out + done + from - col);
    });
  }
}

void Checkpoint::read_strip(const Places& places, int64_t first, int64_t count, float* out) const {
  const int64_t chunk_size = manifest_.chunk_bytes / kFloat;
  while (count > 0) {
    const auto& [start, place] = *std::prev(places.upper_bound(first));
    if (first - start >= place.count) throw InvalidProgram("a read beyond the end of a tensor");
    const int64_t chunk = (first - start) / chunk_size;
    const int64_t skipped = (first - start) % chunk_size;
    const int64_t size = std::min(chunk_size, place.count - chunk * chunk_size);
    const int64_t taken = std::min(count, size - skipped);
    if (taken == size) {
      read_chunk(place, chunk, size, out);
    } else {
      if (held_ != std::pair(&place, chunk)) {
        held_ = {};
        chunk_.resize(std::max(chunk_.size(), static_cast<std::size_t>(size)));
        read_chunk(place, chunk, size, chunk_.data());
        held_ = {&place, chunk};
      }
      std::copy_n(chunk_.data() + skipped, taken, out);
    }
    first += taken;
    count -= taken;
    out += taken;
  }
}

void Checkpoint::read_chunk(const Place& place, int64_t chunk, int64_t count, float* out) const {
  const std::string path = path_of(manifest_.shards[place.shard]);
  const int64_t offset = place.offset + chunk * manifest_.chunk_bytes;
  as_damage([&] {
    if (!file_ || file_->path() != path) file_ = std::make_unique<File>(File::open(path));
    file_->read(offset, out, count * kFloat);
  });
  if (checksum(out, count * kFloat) !=
      checksums_[place.shard][place.first_chunk + static_cast<std::size_t>(chunk)])
    throw DamagedCheckpoint(
        cat(path, " was altered: the chunk at byte ", offset, " fails its checksum"));
}

void seal_checkpoint(const std::string& folder, int ranks, Manifest manifest,
                     const std::string& run) {
  std::set<std::string> others;
  for (const fs::directory_entry& entry : fs::recursive_directory_iterator(folder)) {
    if (entry.is_regular_file()) others.insert(entry.path().lexically_relative(folder));
  }
  const auto bytes_of = [](const std::string& path) { return File::open(path).size(); };
  for (int rank = 0; rank < ranks; ++rank) {
    const std::string name = shard_name(rank, ranks);
    const std::string path = cat(folder, "/", name);
    manifest.shards.push_back(
        {name, bytes_of(path), read_shard_index(path, manifest.chunk_bytes).seal});
    others.erase(name);
  }
  for (const std::string& name : others) {
    const std::string path = cat(folder, "/", name);
    manifest.documents.push_back({name, bytes_of(path), checksum_of(path)});
  }
  write_manifest(cat(folder, "/", kManifestName), manifest, run);
}

}  // namespace trimtab
