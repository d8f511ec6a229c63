// The residual sum and the three norms. But for HeadNorm, a token is one head. LayerNorm is the
// centred one.

#include <cmath>

#include "kernels/cpu/isa/vector.h"
#include "kernels/norm.h"

namespace trimtab::cpu::TRIMTAB_ISA {
namespace {

void residual(const CallOf<ops::Residual>& call) {
  for_rows(call.x, [&]<class T>(T, int64_t i) {
    T* sum = call.x.row<T>(i);
    const float* offsets = call.bias.row<float>(0);
    const T* extra = call.addend ? call.addend.row<T>(i) : nullptr;
    for_vectors(call.x.cols, [=](int64_t j, auto lanes) {
      Vec value = load(sum + j, lanes);
      if (offsets != nullptr) value = value + load(offsets + j, lanes);
      store(sum + j, extra != nullptr ? value + load(extra + j, lanes) : value, lanes);
    });
  });
}

/// The mean of term(first, lanes) over [0, count). Missing lanes have to be zero.
template <class Term>
C10_ALWAYS_INLINE float mean_of(int64_t count, const Term& term) {
  Vec sum(0);
  for_vectors(count, [&](int64_t j, auto lanes) { sum = sum + term(j, lanes); });
  return sum_lanes(sum) / static_cast<float>(count);
}

/// One head's inputs, less their mean if they are centred.
template <class T, bool kCentred>
struct Head {
  const T* data;
  float mean = 0;

  static Head of(const T* data, int64_t width) {
    if (!kCentred) return {data};
    return {data, mean_of(width, [=](int64_t j, auto lanes) { return load(data + j, lanes); })};
  }

  /// The missing lanes are zero.
  template <class Lanes>
  C10_ALWAYS_INLINE Vec operator()(int64_t j, Lanes lanes) const {
    const Vec value = load(data + j, lanes);
    if (!kCentred) return value;
    return lanes == kLanes ? value - Vec(mean) : Vec::set(Vec(0), value - Vec(mean), lanes);
  }
};

template <bool kCentred>
void norm(const CallOf<ops::RmsNorm>& call, const Matrix& bias) {
  const float epsilon = call.attrs.epsilon;
  const int64_t width = call.weight.cols;
  const float* w = call.weight.row<float>(0);
  const float* offsets = bias.row<float>(0);
  for_rows(call.x, [&]<class T>(T, int64_t i) {
    for (int64_t head = 0; head < call.rstd.cols; ++head) {
      const auto in = Head<T, kCentred>::of(call.x.row<T>(i) + head * width, width);
      T* out = call.y.row<T>(i) + head * width;
      const float mean_square = mean_of(width, [=](int64_t j, auto lanes) {
        const Vec value = in(j, lanes);
        return value * value;
      });
      const float r = 1 / std::sqrt(mean_square + epsilon);
      call.rstd.row<float>(i)[head] = r;
      for_vectors(width, [=](int64_t j, auto lanes) {
        const Vec scaled = in(j, lanes) * Vec(r) * load(w + j, lanes);
        store(out + j, kCentred ? scaled + load(offsets + j, lanes) : scaled, lanes);
      });
    }
  });
}

void rms_norm(const CallOf<ops::RmsNorm>& call) { norm<false>(call, {}); }

void layer_norm(const CallOf<ops::LayerNorm>& call) { norm<true>(norm_part(call), call.bias); }

void residual_norm(const CallOf<ops::ResidualNorm>& call) {
  residual(residual_part(call));
  rms_norm(norm_part(call));
}

template <bool kCentred>
void add_weight_gradient(const CallOf<ops::RmsNormBackward>& call, const Matrix& means) {
  const int64_t width = call.weight.cols;
  // One column of heads, with as many rows as there are heads in all.
  const Matrix heads{nullptr, call.x.dtype, call.x.rows * call.rstd.cols, width};
  for_column_ranges(heads, [&]<class T>(T, int64_t first, int64_t count) {
    float* total = call.dweight.row<float>(0) + first;
    for (int64_t i = 0; i < call.x.rows; ++i) {
      for (int64_t head = 0; head < call.rstd.cols; ++head) {
        const Head<T, kCentred> in{call.x.row<T>(i) + head * width + first,
                                   kCentred ? *means.row<float>(i) : 0};
        const T* d = call.dy.row<T>(i) + head * width + first;
        const Vec r(call.rstd.row<float>(i)[head]);
        for_vectors(count, [=](int64_t j, auto lanes) {
          store(total + j, load(total + j, lanes) + load(d + j, lanes) * in(j, lanes) * r, lanes);
        });
      }
    }
  });
}

template <bool kCentred>
void norm_backward(const CallOf<ops::RmsNormBackward>& call) {
  const Matrix means =
      kCentred && call.dweight ? call.scratch.means.matrix(call.x.rows, 1) : Matrix{};
  const int64_t width = call.weight.cols;
  const float* w = call.weight.row<float>(0);
  for_rows(call.x, [&]<class T>(T, int64_t i) {
    for (int64_t head = 0; head < call.rstd.cols; ++head) {
      const auto in = Head<T, kCentred>::of(call.x.row<T>(i) + head * width, width);
      if (means) *means.row<float>(i) = in.mean;
      const T* d = call.dy.row<T>(i) + head * width;
      const T* extra = call.addend ? call.addend.row<T>(i) + head * width : nullptr;
      T* out = call.dx.row<T>(i) + head * width;
      const auto weighted = [=](int64_t j, auto lanes) {
        return load(d + j, lanes) * load(w + j, lanes);
      };
      const float r = call.rstd.row<float>(i)[head];
      const Vec shift(kCentred ? mean_of(width, weighted) : 0);
      const Vec along(r * r * mean_of(width, [=](int64_t j, auto lanes) {
                        return weighted(j, lanes) * in(j, lanes);
                      }));
      for_vectors(width, [=](int64_t j, auto lanes) {
        const Vec result = (weighted(j, lanes) - shift - in(j, lanes) * along) * Vec(r);
        store(out + j, extra != nullptr ? result + load(extra + j, lanes) : result, lanes);
      });
    }
  });
  if (call.dweight) add_weight_gradient<kCentred>(call, means);
}

}  // namespace

void add_norm_kernels(KernelSet& set) {
  set.add<ops::Residual>(residual);
  set.add<ops::RmsNorm>(rms_norm);
  set.add<ops::HeadNorm>(rms_norm);
  set.add<ops::LayerNorm>(layer_norm);
  set.add<ops::ResidualNorm>(residual_norm);
  set.add<ops::RmsNormBackward>(norm_backward<false>);
  set.add<ops::HeadNormBackward>(norm_backward<false>);
  set.add<ops::LayerNormBackward>(norm_backward<true>);
}

}  // namespace trimtab::cpu::TRIMTAB_ISA
