// NF4 weights to real numbers, whole or on their way into a matmul's panels. The format is in
// ops/nf4.h.

#include "ops/kinds/dequantize.h"

#include <bit>
#include <cstring>

#include "kernels/cpu/isa/multiply.h"
#include "ops/kinds/nf4_matmul.h"

namespace trimtab::cpu::TRIMTAB_ISA {
namespace {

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
  Decoder(const Nf4Layout& layout, const Matrix& packed)
      : words_(packed.row<float>(0)),
        levels_(words_ + Nf4Layout::kLevels),
        scales_(words_ + layout.scales()),
        nested_scales_(layout.nested_block > 0 ? words_ + layout.nested_scales() : nullptr),
        block_bits_(std::countr_zero(index_of(layout.block))),
        nested_bits_(std::countr_zero(index_of(layout.nested_block))) {}

  template <class T>
  void decode(std::size_t first, std::size_t count, T* out) const {
    const auto* codes = reinterpret_cast<const std::uint8_t*>(words_ + Nf4Layout::kCodes);
    for (std::size_t i = first; i < first + count;) {
      const float scale = scale_of(i);
      const std::size_t stop = std::min(((i >> block_bits_) + 1) << block_bits_, first + count);
      const auto one = [&](std::size_t j) {
        const int code = j % 2 == 0 ? codes[j / 2] / 16 : codes[j / 2] % 16;
        out[j - first] = static_cast<T>(words_[Nf4Layout::kLevels + code] * scale);
      };
      if (i % 2 != 0) one(i++);
      for (; i + kLanes <= stop; i += kLanes)
        store(out + (i - first), levels_(codes + i / 2) * Vec(scale), kLanes);
      for (; i < stop; ++i) one(i);
    }
  }

  /// The codes of some elements, and the scale of the first.
  void prefetch(std::size_t first, std::size_t count) const {
    for (std::size_t i = 0; i < count + 127; i += 128)
      __builtin_prefetch(words_ + Nf4Layout::kCodes + (first + std::min(i, count)) / 8);
    __builtin_prefetch(scales_ + (first >> block_bits_) / (nested_scales_ != nullptr ? 4 : 1));
  }

 private:
  [[nodiscard]] float scale_of(std::size_t element) const {
    const std::size_t block = element >> block_bits_;
    if (nested_scales_ == nullptr) return scales_[block];
    const std::uint8_t code = reinterpret_cast<const std::uint8_t*>(scales_)[block];
    // Volatile, or the compiler would fuse the product into the sum and skip its rounding.
    const volatile float product =
        words_[Nf4Layout::kNestedLevels + code] * nested_scales_[element >> nested_bits_];
    return product + words_[Nf4Layout::kOffset];
  }

  const float* words_;
  Levels levels_;
  const float* scales_;
  const float* nested_scales_;
  unsigned block_bits_;
  unsigned nested_bits_;
};

void dequantize(const CallOf<ops::Dequantize>& call) {
  const Decoder decoder(call.attrs, call.packed);
  with_type(call.out.dtype, [&]<class T>(T) {
    parallel_ranges(call.attrs.elements, 1, [&](int64_t begin, int64_t end) {
      decoder.decode(begin, end - begin, call.out.row<T>(0) + begin);
    });
  });
}

void nf4_matmul(const CallOf<ops::Nf4Matmul>& call, Bf16Method method) {
  const Decoder decoder(call.attrs.layout, call.packed);
  const int64_t cols = call.attrs.transpose_b ? call.a.cols : call.out.cols;
  const int64_t rows = call.attrs.layout.elements / cols;
  const auto decode = [&](int64_t row, int64_t col, const Matrix& block) {
    with_type(block.dtype, [&]<class T>(T) {
      for (int64_t i = 0; i < block.rows; ++i) {
        decoder.prefetch(std::min(row + i + block.rows, rows - 1) * cols + col, block.cols);
        decoder.decode((row + i) * cols + col, block.cols, block.row<T>(i));
      }
    });
  };
  multiply({{.a = call.a,
             .b = {.dtype = call.a.dtype},
             .bias = call.bias,
             .addend = call.addend,
             .out = call.out},
            call,
            {.transpose_b = call.attrs.transpose_b},
            {.tiles = call.scratch.tiles}},
           method, {.make_b = decode, .staging = call.scratch.decoded});
}

}  // namespace

void add_dequantize_kernels(KernelSet& set) {
  set.add<ops::Dequantize>(dequantize);
  with_method(set.bf16, [&]<Bf16Method kMethod> {
    set.add<ops::Nf4Matmul>([](const auto& call) { nf4_matmul(call, kMethod); });
  });
}

}  // namespace trimtab::cpu::TRIMTAB_ISA
