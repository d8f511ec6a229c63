#pragma once

#include "kernels/aten/tensors.h"
#include "ops/kinds/dequantize.h"

namespace trimtab::aten {

/// Elements of a packed matrix, in fp32 and in the scratch. They start with a block and a nested
/// block, or lie within one.
at::Tensor decoded(const Matrix& packed, const PackedLayout& layout, int64_t first, int64_t count,
                   const ops::Dequantize::Parts<Scratch>& scratch);

}  // namespace trimtab::aten
