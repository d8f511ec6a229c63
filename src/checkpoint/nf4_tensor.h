#pragma once

#include <array>
#include <functional>
#include <vector>

#include "checkpoint/tensor_files.h"
#include "model/parameter.h"

namespace trimtab {

/// A logical tensor in bitsandbytes' NF4. Its scales are in memory, 1/16 byte for each element, and
/// its codes are read or worked out when asked for.
class Nf4Tensor {
 public:
  /// Puts `count` elements, from element `first`, at the address.
  using Values = std::function<void(int64_t first, int64_t count, float*)>;

  /// Quantises as bitsandbytes does, after one pass over the values.
  Nf4Tensor(Values values, int64_t size, bool nested);
  /// One that bitsandbytes has stored under this name. Throws an InputError unless it is whole.
  Nf4Tensor(const TensorFiles& files, const std::string& name, const std::vector<int64_t>& shape);

  /// The tensors that bitsandbytes stores beside `name`, if it has quantised that.
  static std::vector<std::string> companions(const TensorFiles& files, const std::string& name);

  [[nodiscard]] bool nested() const { return !nested_scales_.empty(); }
  void dequantise(int64_t first, int64_t count, float* out) const;
  /// Some words of a rank's box of it, in the parameter's Nf4Layout.
  void pack(const Parameter& parameter, int tensor_index, int64_t first_word, int64_t words,
            void* out) const;

 private:
  void nest();
  /// One to a byte.
  void codes(int64_t first, int64_t count, std::uint8_t* out) const;
  [[nodiscard]] float scale(int64_t element) const;

  int64_t size_;
  Values values_;
  RawTensor stored_codes_;
  std::array<float, 16> levels_{};
  std::vector<float> maxima_;  ///< Of each block; none if they are stored nested.
  std::array<float, 256> nested_levels_{};
  std::vector<std::uint8_t> nested_codes_;
  std::vector<float> nested_scales_;
  float offset_ = 0;
};

}  // namespace trimtab
