#pragma once

#include <array>
#include <functional>

#include "model/parameter.h"

namespace trimtab {

/// A logical tensor of codes and scales, as PackedLayout describes them. Its codes are read or
/// worked out when asked for. It is for one thread.
class PackedTensor {
 public:
  /// Puts `count` elements, from element `first`, at the address.
  using Values = std::function<void(int64_t first, int64_t count, float*)>;

  virtual ~PackedTensor() = default;

  [[nodiscard]] virtual PackedFormat format() const = 0;
  [[nodiscard]] virtual bool nested() const = 0;
  virtual void dequantise(int64_t first, int64_t count, float* out) const;
  /// Some words of a rank's box of it, in the parameter's PackedLayout.
  void pack(const Parameter& parameter, int box, int64_t first_word, int64_t words,
            void* out) const;

 protected:
  /// One to a byte.
  virtual void codes(int64_t first, int64_t count, std::uint8_t* out) const = 0;
  /// Of an element: its scale, or if that is nested the scale of its scale.
  [[nodiscard]] virtual float outer_scale(int64_t element) const = 0;
  [[nodiscard]] virtual std::uint8_t scale_code(int64_t /*element*/) const { return 0; }
  [[nodiscard]] float scale(int64_t element) const;

  std::array<float, 16> levels_{};
  std::array<float, 256> byte_levels_{};
  float offset_ = 0;
  std::uint8_t zero_code_ = 0;
  int64_t run_ = 1;  ///< So many elements, from each multiple of it, have one scale.
};

}  // namespace trimtab
