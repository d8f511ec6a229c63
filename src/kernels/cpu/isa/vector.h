#pragma once

// This folder is compiled once for each instruction set, into the namespace TRIMTAB_ISA.
// Kernels compute in fp32 whatever they load and store, except for the products in panels.h.

#include <ATen/cpu/vec/functional.h>
#include <ATen/cpu/vec/vec.h>

#include <algorithm>
#include <functional>
#include <type_traits>

#include "kernels/cpu/parallel.h"
#include "kernels/gemm.h"
#include "kernels/kernel_set.h"

namespace trimtab::cpu {
void add_scalar_kernels(KernelSet& set);
}

namespace trimtab::cpu::TRIMTAB_ISA {

using Vec = at::vec::Vectorized<float>;
inline constexpr int kLanes = Vec::size();

/// The lane count of a whole vector. As a type, it lets the main loop drop all handling of tails.
using Whole = std::integral_constant<int, kLanes>;

/// Calls body(first, lanes) for each vector of [0, count); only the last has fewer than kLanes.
template <class Body>
C10_ALWAYS_INLINE void for_vectors(int64_t count, const Body& body) {
  int64_t i = 0;
  for (; i + kLanes <= count; i += kLanes) body(i, Whole{});
  if (i < count) body(i, static_cast<int>(count - i));
}

template <class T>
C10_ALWAYS_INLINE Vec load(const T* data, Whole /*lanes*/) {
  if constexpr (std::is_same_v<T, float>) {
    return Vec::loadu(data);
  } else {
    Vec values;
    at::vec::load_to_float<T>(data, values);
    return values;
  }
}

/// The missing lanes are zero.
template <class T>
Vec load(const T* data, int lanes) {
  T padded[kLanes] = {};
  std::copy_n(data, lanes, padded);
  return load(padded, Whole{});
}

template <class T>
C10_ALWAYS_INLINE void store(T* data, const Vec& values, int lanes) {
  if constexpr (std::is_same_v<T, float>) {
    values.store(data, lanes);
#ifdef CPU_CAPABILITY_AVX512
  } else if constexpr (std::is_same_v<T, c10::BFloat16>) {
    _mm256_mask_storeu_epi16(data, static_cast<__mmask16>((1U << static_cast<unsigned>(lanes)) - 1),
                             at::vec::cvtfp32_bf16(values));
#endif
  } else {
    at::vec::convert_from_float<T>(values, values).store(data, lanes);
  }
}

/// Loads from a block of a wide matrix, whose next rows the processor does not foresee. Those may
/// lie past its end, which is harmless to ask for.
template <class T>
C10_ALWAYS_INLINE Vec load_from_block(const T* data, int64_t stride, auto lanes) {
  constexpr int64_t kRowsAhead = 6;
  __builtin_prefetch(data + kRowsAhead * stride);
  return load(data, lanes);
}

using Bits = std::uint32_t __attribute__((vector_size(sizeof(float) * kLanes)));

C10_ALWAYS_INLINE Bits bits_of(const Vec& values) {
  Bits bits;
  values.store(&bits);
  return bits;
}

C10_ALWAYS_INLINE Vec from_bits(const Bits& bits) { return Vec::loadu(&bits); }

/// `maximum` passes a NaN on, so that it reaches the loss.
C10_ALWAYS_INLINE float largest_lane(const Vec& values) {
  return at::vec::vec_reduce_all<float>(
      [](const Vec& a, const Vec& b) { return at::vec::maximum(a, b); }, values);
}

C10_ALWAYS_INLINE float sum_lanes(const Vec& values) {
  return at::vec::vec_reduce_all<float>([](const Vec& a, const Vec& b) { return a + b; }, values);
}

/// e^x, but exactly 0 below e^-64: products of smaller numbers turn denormal, which is very slow.
C10_ALWAYS_INLINE Vec exp_flushed(const Vec& x) {
  return Vec::blendv(x.exp_u20(), Vec(0), x < Vec(-64));
}

/// The exponent is capped, so that a very negative gate gives a tiny number and not a denormal.
C10_ALWAYS_INLINE Vec sigmoid(const Vec& x) {
  return Vec(1) / (Vec(1) + at::vec::clamp_max(x.neg(), Vec(64)).exp_u20());
}

/// Applies a soft cap in place, unless it is 0.
inline void cap(float* x, int64_t count, float softcap) {
  if (softcap == 0) return;
  for_vectors(count, [=](int64_t j, auto lanes) {
    store(x + j, (load(x + j, lanes) * Vec(1 / softcap)).tanh() * Vec(softcap), lanes);
  });
}

/// The cap's derivative, from what it has given. Minus infinity has none.
C10_ALWAYS_INLINE Vec slope_of_cap(const Vec& capped, float softcap) {
  const Vec share = at::vec::clamp_min(capped * Vec(1 / softcap), Vec(-1));
  return Vec(1) - share * share;
}

/// Calls `body` with a value of the C++ type of a weight or activation dtype.
template <class Body>
void with_type(DType dtype, const Body& body) {
  if (dtype == DType::F32) {
    body(float{});
  } else if (dtype == DType::BF16) {
    body(c10::BFloat16{});
  } else {
    body(c10::Half{});
  }
}

/// Calls body(type, row) for each row of `like`, in parallel; `type` is as in `with_type`.
template <class Body>
void for_rows(const Matrix& like, const Body& body) {
  with_type(like.dtype, [&](auto type) {
    parallel_ranges(like.rows, like.cols, [&](int64_t begin, int64_t end) {
      for (int64_t i = begin; i < end; ++i) body(type, i);
    });
  });
}

/// Calls body(type, first, count) for ranges of the columns of `like`, in parallel. A sum over rows
/// that is split this way needs no scratch, and has the same result on any number of threads.
template <class Body>
void for_column_ranges(const Matrix& like, const Body& body) {
  constexpr int64_t kUnit = 64;
  with_type(like.dtype, [&](auto type) {
    parallel_ranges(ceil_div(like.cols, kUnit), like.rows * kUnit, [&](int64_t begin, int64_t end) {
      if (begin < end) body(type, begin * kUnit, std::min(end * kUnit, like.cols) - begin * kUnit);
    });
  });
}

void convert(const Matrix& in, const Matrix& out);

/// fp32 rows, once bf16 numbers have been written over the first half of each.
inline Matrix narrowed_in_place(const Matrix& wide) {
  return {wide.data, DType::BF16, wide.rows, wide.cols, 2 * wide.stride};
}

/// Calls `body` with the method as a constant, from which it can make a kernel.
template <class Body>
void with_method(Bf16Method method, const Body& body) {
  using enum Bf16Method;
  [&]<Bf16Method... kAll> {
    ((method == kAll ? body.template operator()<kAll>() : void()), ...);
  }.template operator()<Widen, Emulate, Dot, Tiles>();
}

void add_byte_state_kernels(KernelSet& set);
void add_dora_kernels(KernelSet& set);
void add_cache_kernels(KernelSet& set);
void add_convolution_kernels(KernelSet& set);
void add_delta_rule_kernels(KernelSet& set);
void add_dequantize_kernels(KernelSet& set);
void add_dropout_kernels(KernelSet& set);
void add_expert_kernels(KernelSet& set);
void add_matmul_kernels(KernelSet& set);
void add_attention_kernels(KernelSet& set);
void add_layer_kernels(KernelSet& set);
void add_norm_kernels(KernelSet& set);

}  // namespace trimtab::cpu::TRIMTAB_ISA
