#include "ops/kinds/dora.h"

#include <cmath>

#include "kernels/cpu/isa/vector.h"

namespace trimtab::cpu::TRIMTAB_ISA {
namespace {

void dora_gains(const CallOf<ops::DoraGains>& call) {
  for_rows(call.b, [&]<class T>(T, int64_t j) {
    float sum = 0;
    for (int64_t r = 0; r < call.b.cols; ++r)
      sum +=
          static_cast<float>(call.b.row<T>(j)[r]) * static_cast<float>(call.products.row<T>(r)[j]);
    const float square = call.squares.row<float>(0)[j] + 2 * call.attrs.scale * sum;
    const float length = std::sqrt(std::max(square, ops::DoraGains::kLeastSquare));
    call.gains.row<float>(0)[j] = call.magnitude.row<float>(0)[j] / length;
    call.inverse_lengths.row<float>(0)[j] = 1 / length;
  });
}

void scale_columns(const CallOf<ops::ScaleColumns>& call) {
  const float* gains = call.gains.row<float>(0);
  const Vec shift(call.attrs.shift);
  for_rows(call.in, [&]<class T>(T, int64_t i) {
    const T* in = call.in.row<T>(i);
    const T* addend = call.addend ? call.addend.row<T>(i) : nullptr;
    T* out = call.out.row<T>(i);
    for_vectors(call.in.cols, [=](int64_t j, auto lanes) {
      const Vec scaled = load(in + j, lanes) * (load(gains + j, lanes) + shift);
      store(out + j, addend != nullptr ? scaled + load(addend + j, lanes) : scaled, lanes);
    });
  });
}

void magnitude_gradient(const CallOf<ops::MagnitudeGradient>& call) {
  with_type(call.dy.dtype, [&]<class D>(D) {
    for_column_ranges(call.z, [&]<class T>(T, int64_t first, int64_t count) {
      const float* factors = call.inverse_lengths.row<float>(0) + first;
      float* total = call.dmagnitude.row<float>(0) + first;
      for (int64_t i = 0; i < call.z.rows; ++i) {
        const T* z = call.z.row<T>(i) + first;
        const D* dy = call.dy.row<D>(i) + first;
        for_vectors(count, [=](int64_t j, auto lanes) {
          const Vec term = load(z + j, lanes) * load(dy + j, lanes) * load(factors + j, lanes);
          store(total + j, load(total + j, lanes) + term, lanes);
        });
      }
    });
  });
}

}  // namespace

void add_dora_kernels(KernelSet& set) {
  set.add<ops::DoraGains>(dora_gains);
  set.add<ops::ScaleColumns>(scale_columns);
  set.add<ops::MagnitudeGradient>(magnitude_gradient);
}

}  // namespace trimtab::cpu::TRIMTAB_ISA
