#pragma once

// Packed weights to real numbers. The format is in ops/packed.h.

#include <bit>
#include <cstring>

#include "kernels/cpu/isa/vector.h"
#include "ops/packed.h"

namespace trimtab::cpu::TRIMTAB_ISA {

#ifdef CPU_CAPABILITY_AVX512

/// Turns a vector's codes into their levels, which lie in one register.
class Levels {
 public:
  explicit Levels(const float* table) : table_(_mm512_loadu_ps(table)) {}

  C10_ALWAYS_INLINE Vec operator()(const std::uint8_t* codes) const {
    const __m128i bytes = _mm_loadl_epi64(reinterpret_cast<const __m128i*>(codes));
    const __m512i twice = _mm512_cvtepu8_epi32(_mm_unpacklo_epi8(bytes, bytes));
    return _mm512_permutexvar_ps(_mm512_srlv_epi32(twice, _mm512_set1_epi64(4)), table_);
  }

 private:
  __m512 table_;
};

#elif defined(CPU_CAPABILITY_AVX2)

/// Turns a vector's codes into their levels, which lie in two registers.
class Levels {
 public:
  explicit Levels(const float* table)
      : low_(_mm256_loadu_ps(table)), high_(_mm256_loadu_ps(table + 8)) {}

  C10_ALWAYS_INLINE Vec operator()(const std::uint8_t* codes) const {
    std::int32_t word = 0;
    std::memcpy(&word, codes, sizeof(word));
    // Each lane gets its code at the bottom. Permutes read three bits of it, and the blend the
    // fourth.
    const __m256i index =
        _mm256_srlv_epi32(_mm256_set1_epi32(word), _mm256_setr_epi32(4, 0, 12, 8, 20, 16, 28, 24));
    return _mm256_blendv_ps(_mm256_permutevar8x32_ps(low_, index),
                            _mm256_permutevar8x32_ps(high_, index),
                            _mm256_castsi256_ps(_mm256_slli_epi32(index, 28)));
  }

 private:
  __m256 low_;
  __m256 high_;
};

#else

/// Turns a vector's codes into their levels, a byte at a time.
class Levels {
 public:
  explicit Levels(const float* table) {
    for (int byte = 0; byte < 256; ++byte) {
      pairs_[byte][0] = table[byte / 16];
      pairs_[byte][1] = table[byte % 16];
    }
  }

  C10_ALWAYS_INLINE Vec operator()(const std::uint8_t* codes) const {
    float levels[kLanes];
    for (int64_t j = 0; j < kLanes / 2; ++j)
      std::memcpy(levels + 2 * j, pairs_[codes[j]], sizeof(pairs_[0]));
    return Vec::loadu(levels);
  }

 private:
  float pairs_[256][2];
};

#endif

class Decoder {
 public:
  Decoder(const PackedLayout& layout, const Matrix& packed)
      : words_(packed.row<float>(0)),
        levels_(words_ + PackedLayout::kLevels),
        scales_(words_ + layout.scales()),
        nested_scales_(layout.nested_block > 0 ? words_ + layout.nested_scales() : nullptr),
        block_bits_(std::countr_zero(index_of(layout.block))),
        nested_bits_(std::countr_zero(index_of(layout.nested_block))),
        byte_codes_(layout.byte_codes()),
        elements_(layout.elements) {}

  template <class T>
  void decode(std::size_t first, std::size_t count, T* out) const {
    const auto* codes = reinterpret_cast<const std::uint8_t*>(words_ + PackedLayout::kCodes);
    for (std::size_t i = first; i < first + count;) {
      const float scale = scale_of(i);
      const std::size_t stop = std::min(((i >> block_bits_) + 1) << block_bits_, first + count);
      for (; byte_codes_ && i < stop; ++i)
        out[i - first] = static_cast<T>(words_[PackedLayout::kByteLevels + codes[i]] * scale);
      const auto one = [&](std::size_t j) {
        const int code = j % 2 == 0 ? codes[j / 2] / 16 : codes[j / 2] % 16;
        out[j - first] = static_cast<T>(words_[PackedLayout::kLevels + code] * scale);
      };
      if (i % 2 != 0 && i < stop) one(i++);
      for (; i + kLanes <= stop; i += kLanes)
        store(out + (i - first), levels_(codes + i / 2) * Vec(scale), kLanes);
      for (; i < stop; ++i) one(i);
    }
  }

  /// Fills a block of a matrix with `cols` columns, and asks for the one below.
  void decode_block(int64_t row, int64_t col, int64_t cols, const Matrix& block) const {
    with_type(block.dtype, [&]<class T>(T) {
      for (int64_t i = 0; i < block.rows; ++i) {
        prefetch(std::min((row + i + block.rows) * cols, elements_ - cols) + col, block.cols);
        decode((row + i) * cols + col, block.cols, block.row<T>(i));
      }
    });
  }

 private:
  /// The codes of some elements, and the scale of the first.
  void prefetch(std::size_t first, std::size_t count) const {
    if (byte_codes_) return;
    for (std::size_t i = 0; i < count + 127; i += 128)
      __builtin_prefetch(words_ + PackedLayout::kCodes + (first + std::min(i, count)) / 8);
    __builtin_prefetch(scales_ + (first >> block_bits_) / (nested_scales_ != nullptr ? 4 : 1));
  }

  [[nodiscard]] float scale_of(std::size_t element) const {
    const std::size_t block = element >> block_bits_;
    if (nested_scales_ == nullptr) return scales_[block];
    const std::uint8_t code = reinterpret_cast<const std::uint8_t*>(scales_)[block];
    // Volatile, or the compiler would fuse the product into the sum and skip its rounding.
    const volatile float product =
        words_[PackedLayout::kByteLevels + code] * nested_scales_[element >> nested_bits_];
    return product + words_[PackedLayout::kOffset];
  }

  const float* words_;
  Levels levels_;
  const float* scales_;
  const float* nested_scales_;
  unsigned block_bits_;
  unsigned nested_bits_;
  bool byte_codes_;
  int64_t elements_;
};

}  // namespace trimtab::cpu::TRIMTAB_ISA
