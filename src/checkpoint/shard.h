#pragma once

// One rank's file of a checkpoint: safetensors with fp32 pieces of logical tensors, and last a
// tensor with the checksum of each chunk of each piece.

#include <string>
#include <vector>

#include "checkpoint/range.h"
#include "checkpoint/safetensors.h"
#include "ops/kinds/host.h"

namespace trimtab {

/// As in "mean/model.norm.weight".
std::string state_name(std::string_view slot, const std::string& tensor);
std::string slot_of(const std::string& state);

struct Piece {
  std::string state;  ///< See `state_name`.
  Range range;
};

std::string shard_name(int rank, int ranks);

class ShardWriter {
 public:
  ShardWriter(const std::string& path, const std::vector<Piece>& pieces, int64_t chunk_bytes);

  /// Takes the next chunk of the pieces, in their order.
  void append(const void* data, int64_t bytes);
  /// Returns once the file is whole and on disk.
  void finish() const;

 private:
  File file_;
  int64_t position_;
  int64_t table_offset_;
  std::vector<std::uint64_t> checksums_;
};

/// What a shard holds, without the values.
struct ShardIndex {
  struct Stored : Piece {
    int64_t offset = 0;
    std::size_t first_chunk = 0;
  };

  std::vector<Stored> pieces;
  std::vector<std::uint64_t> checksums;
  std::string seal;  ///< The checksum of the header and of `checksums`, and so of everything.
};

/// Throws an InputError that names the file unless it is a whole shard.
ShardIndex read_shard_index(const std::string& path, int64_t chunk_bytes);

}  // namespace trimtab
