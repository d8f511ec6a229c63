#pragma once

#include <bit>

#include "kernels/cuda/device.h"
#include "ops/packed.h"

namespace trimtab::cuda::TRIMTAB_PLATFORM {

/// Reads a packed matrix. It has the PackedLayout without the divisions.
class Decoder {
 public:
  Decoder(const Matrix& packed, const PackedLayout& layout)
      : words_(packed.row<float>(0)),
        scales_(layout.scales()),
        nested_scales_(layout.nested_block > 0 ? layout.nested_scales() : 0),
        block_bits_(std::countr_zero(index_of(layout.block))),
        nested_bits_(std::countr_zero(index_of(layout.nested_block))),
        byte_codes_(layout.byte_codes()) {}

  /// From element j on. Unless it is of one, a pack starts on an even element and lies in a block.
  template <int N>
  [[nodiscard]] __device__ Floats<N> at(int64_t j) const {
    const auto levels = Floats<N>::of([&](int n) {
      if (byte_codes_) return words_[PackedLayout::kByteLevels + byte(PackedLayout::kCodes, j + n)];
      const unsigned pair = byte(PackedLayout::kCodes, j / 2 + n / 2);
      const bool first = (N == 1 ? j : n) % 2 == 0;
      return words_[PackedLayout::kLevels + (first ? pair / 16 : pair % 16)];
    });
    return levels * scale_of(j);
  }

 private:
  [[nodiscard]] __device__ unsigned byte(int64_t word, int64_t index) const {
    return reinterpret_cast<const std::uint8_t*>(words_)[4 * word + index];
  }

  [[nodiscard]] __device__ float scale_of(int64_t j) const {
    const auto group = [&](unsigned bits) {
      return static_cast<int64_t>(static_cast<std::uint64_t>(j) >> bits);
    };
    const int64_t block = group(block_bits_);
    if (nested_scales_ == 0) return words_[scales_ + block];
    // The intrinsic keeps the product from being fused into the sum, which would skip its rounding.
    return __fmul_rn(words_[PackedLayout::kByteLevels + byte(scales_, block)],
                     words_[nested_scales_ + group(nested_bits_)]) +
           words_[PackedLayout::kOffset];
  }

  const float* words_;
  int64_t scales_;
  int64_t nested_scales_;  ///< 0 without nesting.
  unsigned block_bits_;
  unsigned nested_bits_;
  bool byte_codes_;
};

}  // namespace trimtab::cuda::TRIMTAB_PLATFORM
