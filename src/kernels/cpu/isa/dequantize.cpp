// NF4 weights to real numbers. The format is in ops/nf4.h.

#include "ops/kinds/dequantize.h"

#include <bit>
#include <cstring>

#include "kernels/cpu/isa/vector.h"

namespace trimtab::cpu::TRIMTAB_ISA {
namespace {

#if defined(CPU_CAPABILITY_AVX2) || defined(CPU_CAPABILITY_AVX512)

/// Turns a vector's codes into their levels, which lie in two registers.
class Levels {
 public:
  explicit Levels(const float* table)
      : low_(_mm256_loadu_ps(table)), high_(_mm256_loadu_ps(table + 8)) {}

  C10_ALWAYS_INLINE Vec operator()(const std::uint8_t* codes) const {
#ifdef CPU_CAPABILITY_AVX2
    return eight(codes);
#else
    return _mm512_insertf32x8(_mm512_castps256_ps512(eight(codes)), eight(codes + 4), 1);
#endif
  }

 private:
  C10_ALWAYS_INLINE __m256 eight(const std::uint8_t* codes) const {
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

/// Writes the elements of the blocks [begin, end).
template <class T>
void unpack(Nf4Layout layout, const float* words, int64_t begin, int64_t end, T* out) {
  const Levels levels(words + Nf4Layout::kLevels);
  const auto* codes = reinterpret_cast<const std::uint8_t*>(words + Nf4Layout::kCodes);
  const float* scales = words + layout.scales();
  const float* nested_scales = words + layout.nested_scales();
  const auto nested_bits =
      static_cast<unsigned>(std::countr_zero(static_cast<std::uint64_t>(layout.nested_block)));
  const auto scale_of = [&](int64_t block) {
    if (layout.nested_block == 0) return scales[block];
    const std::uint8_t code = reinterpret_cast<const std::uint8_t*>(scales)[block];
    // Volatile, or the compiler would fuse the product into the sum and skip its rounding.
    const volatile float product =
        words[Nf4Layout::kNestedLevels + code] *
        nested_scales[static_cast<std::uint64_t>(block * layout.block) >> nested_bits];
    return product + words[Nf4Layout::kOffset];
  };
  for (int64_t block = begin; block < end; ++block) {
    const float scale = scale_of(block);
    int64_t i = block * layout.block;
    const int64_t stop = std::min(i + layout.block, layout.elements);
    for (; i + kLanes <= stop; i += kLanes)
      store(out + i, levels(codes + static_cast<std::uint64_t>(i) / 2) * Vec(scale), kLanes);
    for (; i < stop; ++i) {
      const int code = i % 2 == 0 ? codes[i / 2] / 16 : codes[i / 2] % 16;
      out[i] = static_cast<T>(words[Nf4Layout::kLevels + code] * scale);
    }
  }
}

void dequantize(const CallOf<ops::Dequantize>& call) {
  const auto& layout = call.attrs;
  with_type(call.out.dtype, [&]<class T>(T) {
    parallel_ranges(ceil_div(layout.elements, layout.block), layout.block,
                    [&](int64_t begin, int64_t end) {
                      unpack(layout, call.packed.row<float>(0), begin, end, call.out.row<T>(0));
                    });
  });
}

}  // namespace

void add_dequantize_kernel(KernelSet& set) { set.add<ops::Dequantize>(dequantize); }

}  // namespace trimtab::cpu::TRIMTAB_ISA
