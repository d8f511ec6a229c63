#pragma once

#include <vector>

#include "checkpoint/packed_tensor.h"
#include "checkpoint/tensor_files.h"

namespace trimtab {

/// Experts in MXFP4: floats of 4 bits, with a power of two for every 32. They are stored and packed
/// as [experts, outputs, inputs], and dequantised as [experts, inputs, outputs], which `shape` is.
/// One expert's scales are in memory at a time, and its codes if it is dequantised.
class Mxfp4Tensor final : public PackedTensor {
 public:
  /// Rounds values of about that size, which come in the stored order, with one scale.
  Mxfp4Tensor(Values values, float usual, const std::vector<int64_t>& shape);
  /// Throws an InputError unless it is whole.
  Mxfp4Tensor(const TensorFiles& files, const std::string& name, const std::vector<int64_t>& shape);

  /// The tensors that are stored in place of `name`, if that is in MXFP4.
  static std::vector<std::string> companions(const TensorFiles& files, const std::string& name);

  [[nodiscard]] PackedFormat format() const override { return PackedFormat::Mxfp4; }
  [[nodiscard]] bool nested() const override { return true; }
  void dequantise(int64_t first, int64_t count, float* out) const override;

 protected:
  void codes(int64_t first, int64_t count, std::uint8_t* out) const override;
  [[nodiscard]] float outer_scale(int64_t /*element*/) const override { return 1; }
  [[nodiscard]] std::uint8_t scale_code(int64_t element) const override;

 private:
  /// Bytes of the last expert that was asked for.
  using OfExpert = std::pair<int64_t, std::vector<std::uint8_t>>;

  explicit Mxfp4Tensor(const std::vector<int64_t>& shape);

  int64_t inputs_;
  int64_t outputs_;
  Values values_;
  std::uint8_t usual_code_ = 0;
  RawTensor blocks_;
  RawTensor stored_scales_;
  mutable OfExpert scales_{-1, {}};
  mutable OfExpert codes_{-1, {}};
};

}  // namespace trimtab
