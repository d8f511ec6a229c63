#pragma once

#include <memory>
#include <optional>

#include "checkpoint/range.h"
#include "checkpoint/unchanged.h"
#include "model/expert_files.h"

namespace trimtab {

/// How a model or adapter is stored.
struct ModelFormat {
  std::string stem;  ///< "model" or "adapter_model".
  DType dtype = DType::F32;
  int64_t shard_bytes = INT64_MAX;  ///< A larger tensor gets a file to itself.
  std::uint64_t seed = 0;           ///< Of the rounding.
  /// For an adapter's tensors that replace its base's, which PEFT casts to the base's dtype.
  std::optional<DType> base_dtype;
  std::vector<UnchangedTensor> unchanged = {};  ///< They get the last file to themselves.
  ExpertFiles experts = {};
};

/// Streams whole tensors into Transformers' files: one, or several with an index.
///
/// Several writers can fill the same files, if they list the same tensors.
class ModelWriter {
 public:
  /// The tensors' dtypes are replaced by the format's.
  ModelWriter(std::string folder, std::vector<TensorSpec> tensors, ModelFormat format);

  /// One of the writers does this, before any writes.
  void create() const;
  /// Rounds the values stochastically where the format is narrower, and spoils them in doing so.
  void write(const std::string& tensor, const Range& range, float* values);
  /// Returns once what this writer wrote is on disk, and its files are closed.
  void finish();

 private:
  /// Of a stored tensor.
  struct Place {
    std::size_t file;
    int64_t offset;
  };

  /// A tensor as it is written to. The stored ones are its equal parts.
  struct Whole {
    DType dtype;
    int64_t height;  ///< Its first size, and the next is its last.
    int64_t width;
    int64_t part_bytes;
    std::size_t first_part;
  };

  [[nodiscard]] std::size_t files() const;
  [[nodiscard]] std::string name_of_file(std::size_t file) const;
  [[nodiscard]] std::string path_of(std::size_t file) const;

  std::string folder_;
  ModelFormat format_;
  std::vector<std::string> headers_;
  std::map<std::string, Whole> wholes_;
  std::vector<Place> places_;
  int64_t total_bytes_ = 0;
  int64_t total_parameters_ = 0;
  std::unique_ptr<File> open_;
  std::size_t open_file_ = 0;
};

}  // namespace trimtab
