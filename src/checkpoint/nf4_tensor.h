#pragma once

#include <vector>

#include "checkpoint/packed_tensor.h"
#include "checkpoint/tensor_files.h"
#include "model/settings.h"

namespace trimtab {

/// In bitsandbytes' NF4, or its FP4. Its scales are in memory, 1/16 byte for each element.
class Nf4Tensor final : public PackedTensor {
 public:
  /// Quantises as bitsandbytes does, after one pass over the values. With `part` it takes only
  /// those elements, and nests scales without an offset, so that no code depends on how it is cut.
  Nf4Tensor(Values values, int64_t size, Quantisation kind, std::optional<Cut> part = {});
  /// One that bitsandbytes has stored under this name. Throws an InputError unless it is whole.
  Nf4Tensor(const TensorFiles& files, const std::string& name, const std::vector<int64_t>& shape);

  /// The tensors that bitsandbytes stores beside `name`, if it has quantised that.
  static std::vector<std::string> companions(const TensorFiles& files, const std::string& name);

  [[nodiscard]] PackedFormat format() const override { return PackedFormat::Nf4; }
  [[nodiscard]] bool nested() const override { return !nested_scales_.empty(); }

 protected:
  void codes(int64_t first, int64_t count, std::uint8_t* out) const override;
  [[nodiscard]] float outer_scale(int64_t element) const override;
  [[nodiscard]] std::uint8_t scale_code(int64_t element) const override;

 private:
  void nest(bool with_offset);

  int64_t first_ = 0;  ///< The element at which the scales start.
  Values values_;
  RawTensor stored_codes_;
  std::vector<float> maxima_;  ///< Of each block; none if they are stored nested.
  std::vector<std::uint8_t> nested_codes_;
  std::vector<float> nested_scales_;
};

}  // namespace trimtab
