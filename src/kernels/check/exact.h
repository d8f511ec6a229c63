#pragma once

// Arithmetic in float64 that also works out how far a kernel in fp32 may lie from it.
//
// Each rounding is taken for an independent error, uniform within the unit roundoff of its result.
// Its variance is carried through the formula to first order. So a bound grows with the length of a
// sum and with cancellation, and depends neither on the order of a sum nor on a lucky input.

#include <ATen/core/Tensor.h>

#include "core/dtype.h"

namespace trimtab {

struct Exact {
  at::Tensor value;
  at::Tensor variance;  ///< Of a kernel's error in each element.

  /// What a kernel is given, and so knows without error.
  static Exact given(const at::Tensor& values);
  /// A number that a kernel holds in fp32.
  static Exact constant(double number);

  /// With its elements picked or put in another order.
  template <class Move>
  [[nodiscard]] Exact moved(const Move& move) const {
    return {move(value), move(variance)};
  }
  [[nodiscard]] Exact slice(int64_t dim, int64_t begin, int64_t end) const;
  [[nodiscard]] Exact transposed() const;
  /// After a kernel has kept it in `dtype`.
  [[nodiscard]] Exact kept_as(DType dtype) const;
};

Exact operator+(const Exact& a, const Exact& b);
Exact operator-(const Exact& a, const Exact& b);
Exact operator*(const Exact& a, const Exact& b);
Exact operator/(const Exact& a, const Exact& b);
Exact operator+(const Exact& a, double b);
Exact operator*(const Exact& a, double b);
Exact operator-(double a, const Exact& b);

Exact exp(const Exact& x);
Exact sigmoid(const Exact& x);
Exact erf(const Exact& x);
Exact softplus(const Exact& x);
/// softcap tanh(x / softcap), or x for a cap of 0.
Exact capped(const Exact& x, double softcap);
/// Its derivative, from its result.
Exact slope_of_cap(const Exact& result, double softcap);
Exact power(const Exact& x, double exponent);
/// Exact values that a kernel gets from a function of its maths library, such as a sine.
Exact function_of(const at::Tensor& values);
/// Along the last dimension, which these keep. A kernel sums it in lanes, `run` terms at a time.
Exact row_sum(const Exact& x, int64_t run = INT64_MAX);
Exact row_mean(const Exact& x);
Exact logsumexp(const Exact& x);
Exact joined(const std::vector<Exact>& parts, int64_t dim);

/// Terms that a kernel may add one after another, in any order that ignores their values.
struct Terms {
  at::Tensor sum;
  at::Tensor squares;
  at::Tensor variance;  ///< That they bring with them.
  int64_t count;

  static Terms of(const Exact& term);
  /// The products that make up a matrix product.
  static Terms of(const Exact& a, const Exact& b);
  /// The rows of a matrix.
  static Terms rows_of(const Exact& x);

  [[nodiscard]] Exact total() const;
};

Terms operator+(const Terms& a, const Terms& b);

/// How far a result is from the exact one, and how far rounding can take it. Both are relative to
/// the exact result's size, and leave out the last rounding, to the result's own dtype.
struct Distance {
  double error = 0;
  double bound = 0;

  /// At most 1 for a sound kernel.
  [[nodiscard]] double share() const { return error == 0 ? 0 : error / bound; }
};

/// The worse of two tests: of each element, which finds one that is far off, and of the whole
/// matrix, which finds a slight error in all. `slack` widens the bound.
Distance distance(const at::Tensor& actual, const Exact& exact, double slack = 1);

}  // namespace trimtab
