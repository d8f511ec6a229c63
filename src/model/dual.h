#pragma once

#include <array>
#include <cmath>

namespace trimtab {

/// A number with its derivatives by three variables, so that a loss is written only once.
struct Dual {
  double value = 0;
  std::array<double, 3> slopes{};

  Dual(double constant = 0) : value(constant) {}  // NOLINT(misc-explicit-constructor)

  static Dual variable(double at, std::size_t which) {
    Dual x(at);
    x.slopes.at(which) = 1;
    return x;
  }
  /// A function's result, from its value and its slope here.
  [[nodiscard]] Dual through(double result, double slope) const {
    Dual y(result);
    for (std::size_t i = 0; i < slopes.size(); ++i) y.slopes[i] = slope * slopes[i];
    return y;
  }
};

inline Dual operator+(Dual a, const Dual& b) {
  a.value += b.value;
  for (std::size_t i = 0; i < a.slopes.size(); ++i) a.slopes[i] += b.slopes[i];
  return a;
}
inline Dual operator-(const Dual& x) { return x.through(-x.value, -1); }
inline Dual operator-(const Dual& a, const Dual& b) { return a + -b; }
inline Dual operator*(const Dual& a, const Dual& b) {
  return a.through(a.value * b.value, b.value) + b.through(0, a.value);
}
inline Dual operator/(const Dual& a, double b) { return a.through(a.value / b, 1 / b); }

inline Dual square(const Dual& x) { return x * x; }
inline Dual exp(const Dual& x) { return x.through(std::exp(x.value), std::exp(x.value)); }
inline Dual relu(const Dual& x) { return x.value <= 0 ? Dual() : x; }
inline Dual log_sigmoid(const Dual& x) {
  return x.through(std::fmin(x.value, 0) - std::log1p(std::exp(-std::abs(x.value))),
                   1 / (1 + std::exp(x.value)));
}
inline Dual sigmoid(const Dual& x) { return exp(log_sigmoid(x)); }

}  // namespace trimtab
