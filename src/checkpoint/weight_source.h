#pragma once

#include <optional>
#include <string>
#include <vector>

#include "checkpoint/tensor_files.h"
#include "kernels/kernel_set.h"
#include "model/model.h"

namespace trimtab {

/// Where each parameter's first value comes from: a model's files, an adapter's, or its
/// initialiser.
class WeightSource {
 public:
  /// Checks every tensor's name, shape and dtype against the model. With no `model_files` the
  /// weights are random, and with no `adapter_files` the adapter is new.
  WeightSource(const ModelSettings& settings, const std::vector<std::string>& model_files,
               const std::vector<std::string>& adapter_files);

  /// The narrowest dtype that holds all the model's matrices exactly.
  [[nodiscard]] DType matrix_dtype() const { return matrix_dtype_; }
  /// The config ties the head, but the files hold one that differs. Transformers then keeps both.
  [[nodiscard]] bool unties_head() const { return unties_head_; }
  /// Tensors in the model's files that the config has no place for.
  [[nodiscard]] const std::vector<std::string>& unused() const { return unused_; }

  /// A checksum of a sample of each of the model's own tensors, by name; none if they are random.
  /// It tells models apart without reading them, however their files are cut.
  [[nodiscard]] std::map<std::string, std::string> fingerprint() const;

  /// Puts elements of the parameter's tensor into `staging`.
  [[nodiscard]] Matrix read(const Parameter& parameter, const Range& range, const Scratch& staging,
                            std::uint64_t seed) const;

 private:
  void resolve_model(const Model& model);
  void resolve_adapter(const Model& model);

  TensorFiles model_files_;
  TensorFiles adapter_files_;
  std::map<std::string, StoredTensor> stored_;  ///< By parameter name.
  DType matrix_dtype_ = DType::F32;
  bool unties_head_ = false;
  std::vector<std::string> unused_;
};

}  // namespace trimtab
