#pragma once

#include <vector>

#include "checkpoint/packed_tensor.h"
#include "checkpoint/tensor_files.h"

namespace trimtab {

/// Matrices in FP8's E4M3, with a scale for each block of them. One's scales are in memory at a
/// time.
class Fp8Tensor final : public PackedTensor {
 public:
  using Block = std::array<int64_t, 2>;  ///< As Architecture::scale_block.

  /// Rounds values of about that size, which is the one scale.
  Fp8Tensor(Values values, float usual);
  /// One that is stored in these equal parts. Throws an InputError unless they are whole.
  Fp8Tensor(const TensorFiles& files, const std::vector<std::string>& parts,
            const std::vector<int64_t>& shape, Block block);

  /// The tensors that are stored beside `name`, if that is in FP8. Activations are not quantised,
  /// so their scale has no use.
  static std::vector<std::string> companions(const TensorFiles& files, const std::string& name);

  [[nodiscard]] PackedFormat format() const override { return PackedFormat::Fp8; }
  [[nodiscard]] bool nested() const override { return false; }

 protected:
  void codes(int64_t first, int64_t count, std::uint8_t* out) const override;
  [[nodiscard]] float outer_scale(int64_t element) const override;

 private:
  struct Part {
    RawTensor codes;
    StoredTensor scales;
  };

  void set_levels();

  Values values_;
  float usual_ = 1;
  std::vector<Part> parts_;
  int64_t rows_ = 0;  ///< Of each matrix, of which a part has one or more.
  int64_t cols_ = 0;
  Block block_{};
  mutable std::pair<int64_t, std::vector<float>> scales_{-1, {}};  ///< Of the last matrix.
};

}  // namespace trimtab
