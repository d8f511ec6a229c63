#include "kernels/check/exact.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/scalar_tensor.h>

#include <cfloat>
#include <cmath>
#include <numbers>

#include "kernels/aten/tensors.h"

namespace trimtab {
namespace {

/// The variance of an error that is uniform within `limit`.
constexpr double uniform(double limit) { return limit * limit / 3; }

constexpr double kRoundoff = 0x1p-24;
/// Relative, of one step of a formula, on which a kernel may spend three roundings.
constexpr double kStep = 3 * uniform(kRoundoff);
/// ATen's fast exponential is within 20 units in the last place.
constexpr double kExp = uniform(40 * kRoundoff);
/// The cpu set takes what is below e^-64 for 0.
constexpr double kFlushed = 3 * uniform(1.7e-28);
/// Absolute. ATen's erf is a fit that is within 1.5e-7, in some ten steps.
constexpr double kErf = uniform(1.5e-7) + 10 * kStep;
/// Roots, logarithms and sines are within 2 units in the last place.
constexpr double kFunction = uniform(4 * kRoundoff);
/// The fewest that a kernel sums a row in: those of NEON.
constexpr double kLanes = 4;
/// A sum of uniform errors lies beyond this many standard deviations less than once in 10^13.
constexpr double kDeviations = 8;

Exact rounded(const at::Tensor& value, const at::Tensor& variance, double relative = kStep) {
  return {value, variance.addcmul(value, value, relative)};
}

/// The most that rounding to the dtype changes a number of this size.
at::Tensor roundoff(const at::Tensor& size, at::ScalarType dtype) {
  switch (dtype) {
    case at::kBFloat16:
      return size * 0x1p-8;
    case at::kHalf:
      return size.clamp_min(0x1p-14) * 0x1p-11;
    case at::kFloat:
      return size * kRoundoff;
    default:
      return size * 0;
  }
}

/// The power of two at or below each size.
at::Tensor binade(const at::Tensor& x) {
  return x.view(at::kLong).bitwise_and(0x7FF0'0000'0000'0000L).view(at::kDouble);
}

double number(const at::Tensor& scalar) { return scalar.item<double>(); }

}  // namespace

Exact Exact::given(const at::Tensor& values) {
  const at::Tensor wide = values.to(at::kDouble);
  return {wide, wide.new_zeros({}).expand(wide.sizes())};
}

Exact Exact::constant(double number) {
  return given(at::scalar_tensor(number, at::kDouble)).kept_as(DType::F32);
}

Exact Exact::slice(int64_t dim, int64_t begin, int64_t end) const {
  return moved([=](const at::Tensor& x) { return x.slice(dim, begin, end); });
}

Exact Exact::transposed() const { return {value.mT(), variance.mT()}; }

Exact Exact::kept_as(DType dtype) const {
  const at::Tensor limit = roundoff(value.abs(), aten::scalar_type(dtype));
  return {value, variance.addcmul(limit, limit, uniform(1))};
}

Exact operator+(const Exact& a, const Exact& b) {
  return rounded(a.value + b.value, a.variance + b.variance);
}

Exact operator-(const Exact& a, const Exact& b) {
  return rounded(a.value - b.value, a.variance + b.variance);
}

Exact operator*(const Exact& a, const Exact& b) {
  return rounded(a.value * b.value,
                 (a.variance * b.value.square()).addcmul_(b.variance, a.value.square()));
}

Exact operator/(const Exact& a, const Exact& b) {
  const at::Tensor ratio = a.value / b.value;
  return rounded(ratio, a.variance.addcmul(b.variance, ratio.square()) / b.value.square());
}

Exact operator+(const Exact& a, double b) { return a + Exact::constant(b); }
Exact operator*(const Exact& a, double b) { return a * Exact::constant(b); }
Exact operator-(double a, const Exact& b) { return Exact::constant(a) - b; }

Exact exp(const Exact& x) {
  const at::Tensor e = x.value.exp();
  return {e, (x.variance + kExp).mul_(e).mul_(e).add_(kFlushed)};
}

Exact sigmoid(const Exact& x) {
  const at::Tensor s = x.value.sigmoid();
  return rounded(s, (x.variance + kExp) * (s * (1 - s)).square() + kFlushed, 2 * kStep);
}

Exact erf(const Exact& x) {
  const at::Tensor slope = (-x.value.square()).exp() * (2 * std::numbers::inv_sqrtpi);
  return {x.value.erf(), x.variance * slope.square() + kErf};
}

Exact softplus(const Exact& x) {
  const at::Tensor y = x.value.exp().log1p();
  return rounded(y, x.variance * x.value.sigmoid().square() + kFlushed, kExp + kFunction);
}

Exact capped(const Exact& x, double softcap) {
  if (softcap == 0) return x;
  const Exact share = x * (1 / softcap);
  const at::Tensor y = share.value.tanh();
  return rounded(y, share.variance * (1 - y.square()).square(), kFunction) * softcap;
}

Exact slope_of_cap(const Exact& result, double softcap) {
  const Exact share = result * (1 / softcap);
  return 1 - share * Exact{share.value, 3 * share.variance};  // both factors have the same error
}

Exact power(const Exact& x, double exponent) {
  const at::Tensor y = x.value.pow(exponent);
  return rounded(y, x.variance * (exponent * y / x.value).square(), kFunction);
}

Exact function_of(const at::Tensor& values) { return {values, values.square() * kFunction}; }

/// As in Terms::total, for each lane, and then for each level of a tree that joins lanes and runs.
Exact row_sum(const Exact& x, int64_t run) {
  const auto sum = [](const at::Tensor& terms) { return terms.sum(-1, /*keepdim=*/true); };
  const double chain = static_cast<double>(std::min(x.value.size(-1), run)) / kLanes;
  const double levels = std::log2(x.value.size(-1) + 1) + kLanes;
  const at::Tensor variance =
      sum(x.variance.addcmul(x.value, x.value, (chain + levels) * uniform(kRoundoff)));
  return rounded(sum(x.value), variance, (chain / kLanes + levels) * uniform(kRoundoff));
}

Exact row_mean(const Exact& x) { return row_sum(x) * (1 / static_cast<double>(x.value.size(-1))); }

Exact logsumexp(const Exact& x) {
  const Exact top = Exact::given(x.value.amax(-1, /*keepdim=*/true));
  const Exact total = row_sum(exp(x - top));
  return top + rounded(total.value.log(), total.variance / total.value.square(), kFunction);
}

Exact joined(const std::vector<Exact>& parts, int64_t dim) {
  std::vector<at::Tensor> values;
  std::vector<at::Tensor> variances;
  for (const Exact& part : parts) {
    values.push_back(part.value);
    variances.push_back(part.variance);
  }
  return {at::cat(values, dim), at::cat(variances, dim)};
}

Terms Terms::of(const Exact& term) { return {term.value, term.value.square(), term.variance, 1}; }

Terms Terms::of(const Exact& a, const Exact& b) {
  const at::Tensor left = a.value.square();
  const at::Tensor right = b.value.square();
  const at::Tensor sum = a.value.matmul(b.value);
  const at::Tensor variance = sum.new_zeros(sum.sizes());
  if (a.variance.any().item<bool>()) variance.add_(a.variance.matmul(right));
  if (b.variance.any().item<bool>()) variance.add_(left.matmul(b.variance));
  return {sum, left.matmul(right), variance, a.value.size(-1)};
}

Terms Terms::rows_of(const Exact& x) {
  const auto sum = [](const at::Tensor& terms) { return terms.sum(0, /*keepdim=*/true); };
  return {sum(x.value), sum(x.value.square()), sum(x.variance), x.value.size(0)};
}

/// Each term rounds a partial sum, whose expected square is at most that of the whole sum plus
/// those of the terms.
Exact Terms::total() const {
  const double relative = static_cast<double>(count) * uniform(kRoundoff) + kStep;
  return {sum, variance.add(squares.addcmul(sum, sum), relative)};
}

Terms operator+(const Terms& a, const Terms& b) {
  return {a.sum + b.sum, a.squares + b.squares, a.variance + b.variance, a.count + b.count};
}

Distance distance(const at::Tensor& actual, const Exact& exact, double slack) {
  if (actual.numel() == 0) return {};
  const at::Tensor wide = actual.to(at::kDouble);
  // An overflow is right where the exact result overflows too.
  const at::Tensor excess = (wide - exact.value)
                                .abs_()
                                .sub_(roundoff(binade(wide), actual.scalar_type()))
                                .clamp_min_(0)
                                .masked_fill_(actual == exact.value.to(actual.scalar_type()), 0);
  const double whole = number(excess.norm());
  if (!std::isfinite(whole)) return {INFINITY, 1};
  const double size = std::max<double>(number(exact.value.norm()), FLT_MIN);

  const at::Tensor variance = exact.variance * (slack * slack) + double{FLT_MIN} * FLT_MIN;
  // The errors of a row may all have one cause, so only those of different rows even out.
  const at::Tensor by_row = variance.sum(1);
  const Distance of_all{
      whole / size,
      (std::sqrt(number(by_row.sum())) + kDeviations * std::sqrt(number(by_row.max()))) / size};

  const at::Tensor limits = variance.sqrt_().mul_(kDeviations).flatten();
  const auto worst = (excess.flatten() / limits).argmax().item<int64_t>();
  const double typical = size / std::sqrt(actual.numel());
  const Distance of_one{number(excess.flatten()[worst]) / typical, number(limits[worst]) / typical};
  return of_one.share() > of_all.share() ? of_one : of_all;
}

}  // namespace trimtab
