#pragma once

#include <memory>
#include <set>

#include "checkpoint/manifest.h"
#include "checkpoint/shard.h"

namespace trimtab {

/// Reads any range of a checkpoint's logical tensors, however they were sharded. No value is handed
/// out before its chunk has passed its checksum, and no other chunk is read.
///
/// All damage is thrown as DamagedCheckpoint, which names the file. It is for one thread.
class Checkpoint {
 public:
  /// Checks the manifest, every file's size and every shard's header, and that the pieces make up
  /// each tensor exactly once.
  explicit Checkpoint(std::string folder);

  [[nodiscard]] const Manifest& manifest() const { return manifest_; }
  [[nodiscard]] const std::string& folder() const { return folder_; }
  /// Reads the files beside the shards, and checks them too.
  void verify_documents() const;

  /// Throws an InputError unless the checkpoint has this tensor.
  void require(const std::string& tensor, const std::vector<int64_t>& shape) const;
  /// What it holds of every tensor: the weights, and the slots of the optimizer that wrote it.
  [[nodiscard]] const std::set<std::string>& slots() const { return slots_; }
  void require_slot(const std::string& slot) const;
  void read(std::string_view slot, const std::string& tensor, const Range& range, float* out) const;

 private:
  struct Place {
    int64_t count;
    std::size_t shard;
    int64_t offset;
    std::size_t first_chunk;
  };

  using Places = std::map<int64_t, Place>;  ///< By first element.

  [[nodiscard]] std::string path_of(const ListedFile& file) const;
  void add_shard(const ListedFile& shard);
  void check_complete() const;
  void read_strip(const Places& places, int64_t first, int64_t count, float* out) const;
  void read_chunk(const Place& place, int64_t chunk, int64_t count, float* out) const;

  std::string folder_;
  Manifest manifest_;
  std::set<std::string> slots_{std::string(kWeightsSlot)};
  std::map<std::string, std::map<Strip, Places>> places_;  ///< By state.
  std::vector<std::vector<std::uint64_t>> checksums_;      ///< By shard.
  // The shard that was read last, and the last chunk of which only a part was wanted.
  mutable std::unique_ptr<File> file_;
  mutable std::vector<float> chunk_;
  mutable std::pair<const Place*, int64_t> held_{};
};

/// Lists and checksums what all ranks have written to `folder`, and writes the manifest.
void seal_checkpoint(const std::string& folder, int ranks, Manifest manifest,
                     const std::string& run);

}  // namespace trimtab
