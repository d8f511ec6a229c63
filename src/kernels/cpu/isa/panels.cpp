#include "kernels/cpu/isa/panels.h"

#include <bit>
#include <cstring>

#include "kernels/cpu/onednn.h"

#if defined(__ARM_FEATURE_DOTPROD) || \
    defined(__ARM_FEATURE_SVE)  // the build is for Armv8.2 or later
#define TRIMTAB_ALLOW_BF16 ".arch_extension bf16"
#else
#define TRIMTAB_ALLOW_BF16 ".arch armv8.2-a+bf16"
#endif

namespace trimtab::cpu::TRIMTAB_ISA {
namespace {

constexpr int64_t kLineWords = 16;
constexpr int kToL2 = 2;

template <int kLocality = 3>
C10_ALWAYS_INLINE void prefetch(const float* data, int64_t count) {
  for (int64_t j = 0; j < count; j += kLineWords) __builtin_prefetch(data + j, 0, kLocality);
}

/// Adds the products of the words. The dot products are in assembly so that their instruction set
/// needs no build of its own.
template <Bf16Method kMethod>
C10_ALWAYS_INLINE Vec add_products(const Vec& a, const Vec& b, const Vec& sums) {
  if constexpr (kMethod == Bf16Method::Widen) {
    return at::vec::fmadd(a, b, sums);
#ifdef CPU_CAPABILITY_AVX512
  } else if constexpr (kMethod == Bf16Method::Dot) {
    __m512 result = sums;
    asm("vdpbf16ps %2, %1, %0" : "+v"(result) : "v"(__m512(a)), "v"(__m512(b)));
    return result;
#elif defined(__aarch64__)
  } else if constexpr (kMethod == Bf16Method::Dot) {
    float32x4_t result = sums;
    asm(TRIMTAB_ALLOW_BF16 "\nbfdot %0.4s, %1.8h, %2.8h"
        : "+w"(result)
        : "w"(float32x4_t(a)), "w"(float32x4_t(b)));
    return result;
#endif
  } else {
    const auto first = [](const Vec& pairs) { return from_bits(bits_of(pairs) << 16U); };
    const auto second = [](const Vec& pairs) { return from_bits(bits_of(pairs) & 0xFFFF0000U); };
    return at::vec::fmadd(first(a), first(b), at::vec::fmadd(second(a), second(b), sums));
  }
}

/// One strip by some vectors of a panel, with all sums in registers. A strip of fewer `rows`
/// repeats its last.
template <Bf16Method kMethod, int64_t kVectors>
C10_NOINLINE void multiply_strip(const Strips& a, int64_t rows, const float* panel, float* out,
                                 int64_t stride, float alpha, bool adding) {
  const float* in[kStrip];
  Vec sums[kStrip][kVectors];
#pragma GCC unroll 6
  for (int64_t r = 0; r < kStrip; ++r) {
    in[r] = a.data + std::min(r, rows - 1) * a.row_step;
    for (Vec& sum : sums[r]) sum = Vec(0);
    prefetch(out + std::min(r, rows - 1) * stride, kVectors * kLanes);
  }
  const int64_t step = a.depth_step;
  const float* const end = panel + a.depth * kPanel;
#pragma GCC unroll 4
  for (int64_t p = 0; panel != end; p += step, panel += kPanel) {
    Vec b[kVectors];
#pragma GCC unroll 4
    for (int64_t v = 0; v < kVectors; ++v) b[v] = Vec::loadu(panel + v * kLanes);
#pragma GCC unroll 6
    for (int64_t r = 0; r < kStrip; ++r) {
      float word = 0;
      std::memcpy(&word, in[r] + p, sizeof word);
      const Vec factor(word);
#pragma GCC unroll 4
      for (int64_t v = 0; v < kVectors; ++v)
        sums[r][v] = add_products<kMethod>(factor, b[v], sums[r][v]);
    }
  }
#pragma GCC unroll 6
  for (int64_t r = 0; r < kStrip; ++r) {
    if (r == rows) break;
#pragma GCC unroll 4
    for (int64_t v = 0; v < kVectors; ++v) {
      float* result = out + r * stride + v * kLanes;
      at::vec::fmadd(sums[r][v], Vec(alpha), adding ? Vec::loadu(result) : Vec(0)).store(result);
    }
  }
}

/// The same where the result has fewer columns than a panel.
template <Bf16Method kMethod, int64_t kVectors = kPanel / kLanes>
void multiply_edge(const Strips& a, const float* panel, const Matrix& out, float alpha,
                   bool adding) {
  if constexpr (kVectors > 1) {
    if (out.cols <= (kVectors - 1) * kLanes) {
      multiply_edge<kMethod, kVectors - 1>(a, panel, out, alpha, adding);
      return;
    }
  }
  constexpr int64_t kCols = kVectors * kLanes;
  constexpr auto multiply = multiply_strip<kMethod, kVectors>;
  if (out.cols == kCols) {
    multiply(a, out.rows, panel, out.row<float>(0), out.stride, alpha, adding);
    return;
  }
  float padded[kStrip * kCols] = {};
  for (int64_t r = 0; adding && r < out.rows; ++r)
    std::copy_n(out.row<float>(r), out.cols, padded + r * kCols);
  multiply(a, out.rows, panel, padded, kCols, alpha, adding);
  for (int64_t r = 0; r < out.rows; ++r)
    std::copy_n(padded + r * kCols, out.cols, out.row<float>(r));
}

/// A strip stays in the L1 cache while all the panels pass by.
template <Bf16Method kMethod>
void multiply_block(Strips a, const Panels& b, const Matrix& out, float alpha, bool adding) {
  // Pieces of longer rows are fetched a strip ahead, a share of them for each panel.
  const bool scattered = a.row_step >= 2 * a.depth;
  const int64_t share = ceil_div(kStrip, ceil_div(out.cols, kPanel));
  for (int64_t i = 0; i < out.rows; i += kStrip, a.data += kStrip * a.row_step) {
    const int64_t rows = std::min(kStrip, out.rows - i);
    const int64_t last = scattered ? std::min(2 * kStrip, out.rows - i) : 0;
    const float* panel = b.data;
    for (int64_t j = 0, ahead = kStrip; j < out.cols; j += kPanel, panel += b.stride) {
      for (const int64_t end = std::min(ahead + share, last); ahead < end; ++ahead)
        prefetch<kToL2>(a.data + ahead * a.row_step, a.depth);
      if (j + kPanel <= out.cols) {
        multiply_strip<kMethod, kPanel / kLanes>(a, rows, panel, out.row<float>(i) + j, out.stride,
                                                 alpha, adding);
      } else {
        multiply_edge<kMethod>(a, panel, out.block(i, rows, j, out.cols - j), alpha, adding);
      }
    }
  }
}

/// oneDNN takes fixed strides, so its left operand and its sums lie here. What is left of the depth
/// after its shapes goes to the dot product.
void multiply_tiles(Strips a, const Panels& whole, const Matrix& out, float alpha, bool adding) {
  using namespace onednn;
  Panels b = whole;
  alignas(64) float left[kRows * kStride];
  alignas(64) float sums[kRows * kCols];
  while (kPanel == kCols && a.depth >= kLeastDepth && is_enabled()) {
    const int64_t depth =
        std::min(kMostDepth, static_cast<int64_t>(std::bit_floor(index_of(a.depth))));
    for (int64_t i = 0; i < out.rows; i += kRows) {
      const int64_t rows = std::min(kRows, out.rows - i);
      for (int64_t r = 0; r < kRows; ++r) {
        std::memcpy(left + r * kStride, a.data + (i + std::min(r, rows - 1)) * a.row_step,
                    index_of(depth) * sizeof(float));
      }
      for (int64_t j = 0; j < out.cols; j += kCols) {
        std::ranges::fill(sums, 0.0F);
        add_product(left, b.from(0, j).data, depth, sums);
        for (int64_t r = 0; r < rows; ++r) {
          float* result = out.row<float>(i + r) + j;
          for_vectors(std::min(kCols, out.cols - j), [&](int64_t n, auto lanes) {
            const Vec before = adding ? load(result + n, lanes) : Vec(0);
            store(result + n, at::vec::fmadd(load(sums + r * kCols + n, lanes), Vec(alpha), before),
                  lanes);
          });
        }
      }
    }
    release();
    a = {a.data + depth, a.depth - depth, a.row_step};
    b = b.from(2 * depth, 0);
    adding = true;
  }
  if (a.depth > 0) multiply_block<Bf16Method::Dot>(a, b, out, alpha, adding);
}

}  // namespace

void multiply_panels(const Strips& a, const Panels& b, const Matrix& out, float alpha,
                     bool adding) {
  using enum Bf16Method;
  constexpr std::array kByMethod{&multiply_block<Widen>, &multiply_block<Emulate>,
                                 &multiply_block<Dot>, &multiply_tiles};
  kByMethod[index_of(b.method)](a, b, out, alpha, adding);
}

}  // namespace trimtab::cpu::TRIMTAB_ISA
