// Feeds mutated checkpoints to the readers, under sanitizers: fuzz_readers COUNT SEED
// A bad input may only end in an InputError. After a failure it is left in the folder that is
// named.

#include <unistd.h>

#include <filesystem>
#include <fstream>
#include <iostream>
#include <numeric>
#include <span>

#include "checkpoint/checkpoint.h"
#include "core/checksum.h"
#include "core/text.h"
#include "mutator.h"
#include "trimtab/error.h"

// NOLINTNEXTLINE(bugprone-reserved-identifier): the sanitizer looks for this name.
extern "C" [[gnu::visibility("default")]] const char* __asan_default_options() {
  return "max_allocation_size_mb=32:hard_rss_limit_mb=1024:quarantine_size_mb=64:handle_abort=1";
}

namespace trimtab {
namespace {

namespace fs = std::filesystem;

constexpr unsigned kSecondsAnInput = 30;

/// The bytes of a checkpoint's files, by name.
using Files = std::map<std::string, std::string>;

struct Seed {
  Files files;
  int64_t chunk_bytes;
};

std::string contents(const fs::path& path) { return cat(std::ifstream(path).rdbuf()); }

Seed read_seed(const fs::path& folder) {
  Seed seed{{}, read_manifest(folder / kManifestName).chunk_bytes};
  for (const fs::directory_entry& entry : fs::directory_iterator(folder))
    seed.files[entry.path().filename()] = contents(entry.path());
  return seed;
}

/// The same state in smaller chunks, since no piece of a fixture has a second one.
Seed rechunked(const fs::path& source, int64_t chunk_bytes, const fs::path& folder) {
  const Manifest manifest = read_manifest(source / kManifestName);
  fs::create_directory(folder);
  for (const ListedFile& shard : manifest.shards) {
    const auto stored = read_shard_index(source / shard.name, manifest.chunk_bytes).pieces;
    const std::string bytes = contents(source / shard.name);
    ShardWriter writer(folder / shard.name, {stored.begin(), stored.end()}, chunk_bytes);
    for (const ShardIndex::Stored& piece : stored) {
      const int64_t end = piece.offset + piece.range.count * size_of(DType::F32);
      for (int64_t at = piece.offset; at < end; at += chunk_bytes)
        writer.append(bytes.data() + at, std::min(chunk_bytes, end - at));
    }
    writer.finish();
  }
  seal_checkpoint(folder, static_cast<int>(manifest.shards.size()),
                  {chunk_bytes, manifest.progress, manifest.tensors}, "{}");
  Seed seed = read_seed(folder);
  fs::remove_all(folder);
  return seed;
}

/// Without a checksum, the old one stays.
void relist(std::string& manifest, const ListedFile& file) {
  const std::size_t name = manifest.find(cat(R"("name": ")", file.name));
  manifest.replace(manifest.rfind('"', name - 1) - 16, file.checksum.size(), file.checksum);
  const std::size_t size = manifest.rfind(R"("bytes")", name);
  manifest.replace(size, manifest.find(',', size) - size, cat(R"("bytes": )", file.bytes));
}

class Fuzzer {
 public:
  Fuzzer(fs::path folder, std::uint64_t seed) : folder_(std::move(folder)), mutator_(seed) {}

  /// Changes one file or a few. Mostly it then mends the checksums, to reach the code behind them.
  void try_one(const std::vector<Seed>& seeds) {
    const Seed& seed = mutator_.pick(seeds);
    const bool resealed = !mutator_.one_in(5);
    const bool of_manifest = mutator_.one_in(2);
    // The manifest has the file's new size, so that only a checksum can give it away.
    const bool stale = !of_manifest && mutator_.one_in(4);
    Files files = seed.files;
    fs::remove_all(folder_);
    fs::create_directory(folder_);

    std::string& manifest = files.at(kManifestName);
    if (!of_manifest || mutator_.one_in(8)) {
      auto chosen = files.begin();
      do {
        chosen = files.begin();
        std::advance(chosen, mutator_.below(files.size()));
      } while (chosen->first == kManifestName);
      ListedFile listed = change_file(chosen->first, chosen->second, seed.chunk_bytes);
      if (stale) listed.checksum.clear();
      if (resealed && chosen->second != seed.files.at(listed.name)) relist(manifest, listed);
    }
    std::string head = manifest.substr(0, manifest.find('\n') + 1);
    std::string rest = resealed ? "{" + manifest.substr(head.size()) : manifest;
    if (of_manifest) {
      do mutator_.json(rest);
      while (mutator_.one_in(3));
    }
    if (resealed) {
      rest.erase(0, 1);
      head = cat(R"({"checksum": ")", hex(checksum(rest.data(), std::ssize(rest))), "\",\n");
    }
    manifest = resealed ? head + rest : rest;
    for (const auto& [name, bytes] : files) write(name, bytes);

    const bool lost = mutator_.one_in(50);
    if (lost) lose(files);
    const bool whole = read_checkpoint();
    if (!lost && files == seed.files) {
      if (!whole) throw std::logic_error("a sound checkpoint was rejected");
    } else if (whole && (!resealed || stale)) {
      throw std::logic_error("damage went unnoticed");
    }
  }

  /// Within the limits on size, but gigabytes once parsed. No mutation grows a file that far.
  void try_flood() {
    const std::uint64_t length = 16 * 1024 * 1024;
    const std::string flood(length, '[');
    fs::create_directory(folder_);
    write(kManifestName, flood);
    write("flood", std::string(reinterpret_cast<const char*>(&length), sizeof length) + flood);
    accepts("read_manifest", [&] { read_manifest(folder_ / kManifestName); });
    accepts("SafetensorsReader", [&] { read_tensors(folder_ / "flood"); });
  }

  /// False unless every reader has both accepted and rejected something.
  [[nodiscard]] bool report() const {
    bool thorough = tallies_.size() == 6;
    for (const auto& [reader, tally] : tallies_) {
      std::cout << reader << ": " << tally.accepted << " accepted, " << tally.rejected
                << " rejected\n";
      thorough = thorough && tally.accepted > 0 && tally.rejected > 0;
    }
    return thorough;
  }

 private:
  struct Tally {
    int64_t accepted = 0;
    int64_t rejected = 0;
  };

  template <class Read>
  bool accepts(const char* reader, const Read& read) {
    try {
      read();
    } catch (const InputError&) {
      ++tallies_[reader].rejected;
      return false;
    }
    ++tallies_[reader].accepted;
    return true;
  }

  void write(const std::string& name, const std::string& bytes) const {
    fs::remove(folder_ / name);
    File::create(folder_ / name).write(0, bytes.data(), std::ssize(bytes));
  }

  /// Tries the file by itself, and returns what a manifest would have to say of it.
  ListedFile change_file(const std::string& name, std::string& bytes, int64_t chunk_bytes) {
    const bool has_tensors = name.ends_with(".safetensors");
    do has_tensors ? mutator_.safetensors(bytes) : mutator_.bytes(bytes);
    while (mutator_.one_in(3));
    write(name, bytes);
    const std::string path = folder_ / name;
    ListedFile listed{name, std::ssize(bytes),
                      hex(checksum(File::open(path), 0, std::ssize(bytes)))};
    if (has_tensors && accepts("SafetensorsReader", [&] { read_tensors(path); }) &&
        name.starts_with("state-")) {
      accepts("read_shard_index",
              [&] { listed.checksum = read_shard_index(path, chunk_bytes).seal; });
    }
    return listed;
  }

  /// Removes a file, and may put a folder in its place.
  void lose(const Files& files) {
    auto lost = files.begin();
    std::advance(lost, mutator_.below(files.size()));
    const fs::path path = folder_ / lost->first;
    fs::remove(path);
    if (mutator_.one_in(2)) fs::create_directory(path);
    accepts("SafetensorsReader", [&] { read_tensors(path); });
  }

  static void read_tensors(const std::string& path) {
    const SafetensorsReader reader(path);
    for (const auto& [name, entry] : reader.tensors()) {
      if (!entry.dtype) continue;
      const int64_t bytes = TensorSpec{name, entry.shape, *entry.dtype}.bytes();
      if (bytes < 0 || entry.offset < reader.data_start() ||
          entry.offset + bytes > reader.file().size())
        throw std::logic_error(cat(name, " was accepted, but lies outside its file"));
    }
  }

  bool read_checkpoint() {
    std::optional<Checkpoint> checkpoint;
    accepts("read_manifest", [&] { read_manifest(folder_ / kManifestName); });
    accepts("Checkpoint", [&] { checkpoint.emplace(folder_); });
    if (!checkpoint) return false;
    const Checkpoint& opened = *checkpoint;
    const bool documents =
        accepts("Checkpoint::verify_documents", [&] { opened.verify_documents(); });
    return accepts("Checkpoint::read", [&] { read_state(opened); }) && documents;
  }

  /// Each tensor as a whole, and then some range of it.
  void read_state(const Checkpoint& checkpoint) {
    for (const auto& [tensor, shape] : checkpoint.manifest().tensors) {
      const auto size = std::reduce(shape.begin(), shape.end(), int64_t{1}, std::multiplies{});
      for (const std::string& slot : checkpoint.slots()) {
        std::vector<float> all(static_cast<std::size_t>(size));
        checkpoint.read(slot, tensor, {0, size}, all.data());
        const std::size_t first = mutator_.below(all.size());
        std::vector<float> part(1 + mutator_.below(all.size() - first));
        checkpoint.read(slot, tensor, {static_cast<int64_t>(first), std::ssize(part)}, part.data());
        if (!std::ranges::equal(std::as_bytes(std::span(part)),
                                std::as_bytes(std::span(all).subspan(first, part.size()))))
          throw std::logic_error(cat("two reads of ", tensor, " differ"));
      }
    }
  }

  fs::path folder_;
  Mutator mutator_;
  std::map<std::string, Tally> tallies_;
};

bool fuzz(std::uint64_t count, std::uint64_t seed) {
  const fs::path folder = fs::temp_directory_path() / cat("trimtab-fuzz-", ::getpid());
  fs::remove_all(folder);
  std::cerr << count << " inputs from seed " << seed << ", in " << folder.string() << '\n';
  std::vector<Seed> seeds;
  for (const char* kind : {"checkpoint-v1/full", "checkpoint-v1/lora", "checkpoint-v2/full"}) {
    const fs::path source = fs::path(TRIMTAB_FIXTURES) / kind / "checkpoint-2";
    seeds.push_back(read_seed(source));
    seeds.push_back(rechunked(source, 52, folder));
  }
  Fuzzer fuzzer(folder, seed);
  for (std::uint64_t input = 0; input < count; ++input) {
    ::alarm(kSecondsAnInput);  // ends a hang
    fuzzer.try_one(seeds);
  }
  fuzzer.try_flood();
  fs::remove_all(folder);
  return fuzzer.report();
}

}  // namespace
}  // namespace trimtab

int main(int count, char** arguments) {
  try {
    if (count != 3) throw std::invalid_argument("usage: fuzz_readers COUNT SEED");
    if (trimtab::fuzz(std::stoull(arguments[1]), std::stoull(arguments[2]))) return 0;
    std::cerr << "some reader accepted nothing, or rejected nothing\n";
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
  }
  return 1;
}
