#include "kernels/cpu/blas.h"

#include <dlfcn.h>

#include "trimtab/error.h"

namespace trimtab::cpu {
namespace {

using FortranSgemm = void (*)(const char*, const char*, const int*, const int*, const int*,
                              const float*, const void*, const int*, const void*, const int*,
                              const float*, void*, const int*);

/// The search covers the library itself, where MKL is, and those it needs, where OpenBLAS is.
FortranSgemm find_sgemm() {
  void* library = dlopen("libtorch_cpu.so", RTLD_LAZY | RTLD_NOLOAD);
  void* symbol = library == nullptr ? nullptr : dlsym(library, "sgemm_");
  if (symbol == nullptr)
    throw InputError("this build of torch has no BLAS to call; set kernels to aten");
  return reinterpret_cast<FortranSgemm>(symbol);
}

}  // namespace

void sgemm(const Matrix& a, const Matrix& b, const Matrix& out, const MatmulAttrs& attrs,
           float beta) {
  static const FortranSgemm fortran_sgemm = find_sgemm();
  const auto m = static_cast<int>(out.rows);
  const auto n = static_cast<int>(out.cols);
  const auto k = static_cast<int>(attrs.transpose_a ? a.rows : a.cols);
  const auto a_stride = static_cast<int>(a.stride);
  const auto b_stride = static_cast<int>(b.stride);
  const auto out_stride = static_cast<int>(out.stride);
  // BLAS is column-major, and so computes the transpose: b' a'.
  fortran_sgemm(attrs.transpose_b ? "T" : "N", attrs.transpose_a ? "T" : "N", &n, &m, &k,
                &attrs.alpha, b.data, &b_stride, a.data, &a_stride, &beta, out.data, &out_stride);
}

}  // namespace trimtab::cpu
