#pragma once

#include "kernels/cpu/isa/vector.h"

namespace trimtab::cpu::TRIMTAB_ISA {

/// Works on a block of a matrix, whose first row and column it is given.
using BlockFunction = c10::function_ref<void(int64_t, int64_t, const Matrix&)>;

/// What a matmul does to its matrices on the way, while each block is in the cache.
struct Fusion {
  /// These fill a block of an operand, as it would be stored. The operand itself is then not read.
  BlockFunction make_a = nullptr;
  BlockFunction make_b = nullptr;
  Scratch staging = {};  ///< For those blocks.
  /// Takes each finished fp32 block of the result in place of `out`, which must have no addend.
  BlockFunction take_out = nullptr;
};

void multiply(const Gemm& gemm, Bf16Method method, const Fusion& fusion = {});

/// Returns false, and does nothing, unless the matmul is thin and has few rows.
bool multiply_thin(const Gemm& gemm, const Fusion& fusion);

}  // namespace trimtab::cpu::TRIMTAB_ISA
