#include "checkpoint/rounding.h"

#include <c10/util/BFloat16.h>
#include <c10/util/Half.h>

#include <cstring>

#include "kernels/cpu/parallel.h"

namespace trimtab {
namespace {

/// `draw` is uniform in (0, 1). No finite value is made infinite that the nearest would leave so.
template <class T>
std::uint16_t rounded(float value, float draw) {
  const T nearest(value);
  const float error = std::abs(value - float{nearest});
  const int away = std::abs(value) > std::abs(float{nearest}) ? 1 : -1;
  const T other(static_cast<std::uint16_t>(nearest.x + away), T::from_bits());
  return draw * std::abs(float{other} - float{nearest}) < error ? other.x : nearest.x;
}

template <class T>
void round_to(float* values, const Range& range, int64_t width, RandomKey key) {
  range.for_stretches(width, [&](int64_t first, int64_t done, int64_t count) {
    cpu::parallel_ranges(count, 1, [&](int64_t begin, int64_t end) {
      for (int64_t i = begin; i < end; ++i) {
        const auto bits = rounded<T>(values[done + i], (key.with(first + i).uniform() + 1) / 2);
        std::memcpy(values + done + i, &bits, sizeof bits);
      }
    });
  });
  auto* packed = reinterpret_cast<std::byte*>(values);
  for (int64_t i = 1; i < range.count; ++i) std::memcpy(packed + 2 * i, values + i, 2);
}

}  // namespace

void round_stochastically(float* values, const Range& range, int64_t width, DType dtype,
                          RandomKey key) {
  if (dtype == DType::BF16) round_to<c10::BFloat16>(values, range, width, key);
  if (dtype == DType::F16) round_to<c10::Half>(values, range, width, key);
}

}  // namespace trimtab
