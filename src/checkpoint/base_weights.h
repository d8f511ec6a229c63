#pragma once

#include <map>
#include <memory>
#include <string>
#include <vector>

#include "checkpoint/packed_tensor.h"
#include "checkpoint/tensor_files.h"
#include "model/model.h"

namespace trimtab {

/// The tensors of a whole model, by the names that Transformers saves them under, however the files
/// spell those. With no files, there are none.
class BaseWeights {
 public:
  using Checksums = std::map<std::string, std::string>;

  /// Checks every tensor's name, shape and dtype against the config.
  BaseWeights(const std::string& config, const std::vector<std::string>& paths);

  /// The narrowest dtype that holds all the matrices exactly, quantised ones aside.
  [[nodiscard]] DType matrix_dtype() const { return matrix_dtype_; }
  /// The config ties the head, but the files hold one that differs. Transformers then keeps both.
  [[nodiscard]] bool unties_head() const { return unties_head_; }
  /// Tensors in the files that the config has no place for.
  [[nodiscard]] const std::vector<std::string>& unused() const { return unused_; }
  [[nodiscard]] const ExpertFiles& expert_files() const { return expert_files_; }
  /// What a saved model has to hold besides its parameters.
  [[nodiscard]] const std::vector<UnchangedTensor>& unchanged() const { return unchanged_; }
  /// The checksum of all values of every `shares`-th tensor from the `share`-th, by name. It does
  /// not depend on the files' dtype, nor on how they are cut.
  [[nodiscard]] Checksums checksums(int share, int shares, int threads) const;
  /// The checksum of a sample of each tensor, by which the first checkpoints know their model.
  [[nodiscard]] Checksums sampled_checksums() const;

  /// A tied head is the embedding.
  [[nodiscard]] std::string canonical(const std::string& name) const;
  /// None if the tensor is quantised, or there are no files.
  [[nodiscard]] const StoredTensor* plain(const std::string& name) const;
  /// None unless it is quantised.
  [[nodiscard]] std::unique_ptr<PackedTensor> quantised(const std::string& name) const;

 private:
  struct Quantised {
    std::vector<std::string> parts;
    std::vector<int64_t> shape;
    PackedFormat format;
  };

  /// Gives `count` of a tensor's values, from the `first`.
  using Values = std::function<std::vector<float>(int64_t first, int64_t count)>;

  /// With its size. A quantised tensor is dequantised.
  [[nodiscard]] std::pair<Values, int64_t> values_of(const std::string& name) const;
  [[nodiscard]] std::vector<std::string> stored_names() const;
  void resolve(const Model& model);
  void find_expert_files(const Model& model);
  /// Returns the stored tensors that it consists of, or none if it is not quantised.
  std::vector<std::string> resolve_quantised(const Parameter& parameter, const Model& model,
                                             const std::vector<std::string>& parts);
  [[nodiscard]] std::string spelling_of(const std::string& name) const;
  [[nodiscard]] std::vector<std::string> parts_of(const Parameter& parameter) const;

  TensorFiles files_;
  ModuleNames names_;
  ExpertFiles expert_files_;
  std::array<int64_t, 2> scale_block_{};
  std::string embedding_;
  std::string head_;
  bool tied_ = false;
  std::map<std::string, StoredTensor> plain_;
  std::map<std::string, Quantised> quantised_;
  DType matrix_dtype_ = DType::F32;
  bool unties_head_ = false;
  std::vector<std::string> unused_;
  std::vector<UnchangedTensor> unchanged_;
};

}  // namespace trimtab
