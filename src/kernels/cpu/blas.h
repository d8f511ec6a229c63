#pragma once

#include "kernels/call.h"

namespace trimtab::cpu {

/// out = alpha a b + beta out, all fp32, by the BLAS inside the torch wheel. Calling it directly
/// spares each of attention's many small products the making of three tensors.
void sgemm(const Matrix& a, const Matrix& b, const Matrix& out, const MatmulAttrs& attrs,
           float beta);

}  // namespace trimtab::cpu
