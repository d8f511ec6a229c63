#pragma once

// A checkpoint's manifest.json. docs/checkpoints.md defines the format.

#include <map>
#include <string>
#include <vector>

#include "checkpoint/progress.h"
#include "core/dtype.h"
#include "trimtab/error.h"

namespace trimtab {

inline constexpr const char* kManifestName = "manifest.json";
inline constexpr int64_t kCheckpointVersion = 2;

/// The shapes of logical tensors, by name.
using Shapes = std::map<std::string, std::vector<int64_t>>;

struct ListedFile {
  std::string name;  ///< Relative to the checkpoint's folder.
  int64_t bytes = 0;
  std::string checksum;
};

struct Manifest {
  int64_t chunk_bytes = 0;
  Progress progress;
  Shapes tensors;
  std::vector<ListedFile> shards;
  std::vector<ListedFile> documents;  ///< All other files.
};

/// Whatever keeps a file of a checkpoint from being read is damage.
template <class Read>
auto as_damage(const Read& read) {
  try {
    return read();
  } catch (const Error& error) {
    throw DamagedCheckpoint(error.what());
  }
}

/// Takes a file of at most 64 MiB and 2^22 values that lists at most 65,536 shards, chunks of at
/// most 16 MiB, and tensors of at most 2^48 elements. Throws DamagedCheckpoint, or for a later
/// version InputError.
Manifest read_manifest(const std::string& path);

/// `run` is a JSON object in which the caller identifies the job. The engine never reads it.
void write_manifest(const std::string& path, const Manifest& manifest, const std::string& run);

}  // namespace trimtab
