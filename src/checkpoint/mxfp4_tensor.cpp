#include "checkpoint/mxfp4_tensor.h"

#include <cmath>

namespace trimtab {
namespace {

constexpr int64_t kBlock = 32;
constexpr int kBias = 127;
constexpr std::array<float, 8> kSizes{0, 0.5, 1, 1.5, 2, 3, 4, 6};

}  // namespace

Mxfp4Tensor::Mxfp4Tensor(const std::vector<int64_t>& shape)
    : inputs_(shape.at(1)), outputs_(shape.at(2)) {
  std::ranges::transform(kSizes, std::ranges::copy(kSizes, levels_.begin()).out, std::negate{});
  for (int code = 0; code < 256; ++code)
    byte_levels_[index_of(code)] = std::ldexp(1.F, code - kBias);
}

Mxfp4Tensor::Mxfp4Tensor(Values values, float usual, const std::vector<int64_t>& shape)
    : Mxfp4Tensor(shape) {
  values_ = std::move(values);
  usual_code_ = static_cast<std::uint8_t>(kBias + std::ilogb(usual));
}

Mxfp4Tensor::Mxfp4Tensor(const TensorFiles& files, const std::string& name,
                         const std::vector<int64_t>& shape)
    : Mxfp4Tensor(shape) {
  blocks_ = files.raw(name + "_blocks", "U8", {shape[0], outputs_, inputs_ / kBlock, kBlock / 2});
  stored_scales_ = files.raw(name + "_scales", "U8", {shape[0], outputs_, inputs_ / kBlock});
}

std::vector<std::string> Mxfp4Tensor::companions(const TensorFiles& files,
                                                 const std::string& name) {
  if (!files.contains(name + "_blocks")) return {};
  return {name + "_blocks", name + "_scales"};
}

void Mxfp4Tensor::codes(int64_t first, int64_t count, std::uint8_t* out) const {
  if (values_) {
    std::vector<float> values(index_of(count));
    values_(first, count, values.data());
    std::ranges::transform(values, out, [factor = 2 / byte_levels_[usual_code_]](float value) {
      int code = value < 0 ? 8 : 0;
      for (std::size_t i = 0; i + 1 < kSizes.size(); ++i)
        code += static_cast<int>(std::abs(value) * factor > kSizes[i] + kSizes[i + 1]);
      return static_cast<std::uint8_t>(code);
    });
    return;
  }
  std::vector<std::uint8_t> pairs(index_of(ceil_div(first % 2 + count, 2)));
  blocks_.read(first / 2, std::ssize(pairs), pairs.data());
  for (int64_t i = 0, j = first % 2; i < count; ++i, ++j)
    out[i] = j % 2 == 0 ? pairs[index_of(j / 2)] & 15U : pairs[index_of(j / 2)] >> 4U;
}

std::uint8_t Mxfp4Tensor::scale_code(int64_t element) const {
  if (values_) return usual_code_;
  const int64_t blocks = inputs_ * outputs_ / kBlock;
  if (const int64_t expert = element / kBlock / blocks; expert != scales_.first) {
    scales_.first = expert;
    scales_.second.resize(index_of(blocks));
    stored_scales_.read(expert * blocks, blocks, scales_.second.data());
  }
  return scales_.second[index_of(element / kBlock % blocks)];
}

void Mxfp4Tensor::dequantise(int64_t first, int64_t count, float* out) const {
  constexpr int64_t kPiece = 65536;
  const int64_t size = inputs_ * outputs_;
  Range{first, count}.for_rows(
      outputs_, [&](int64_t row, int64_t col, int64_t done, int64_t taken) {
        const int64_t expert = row / inputs_;
        if (expert != codes_.first) {
          codes_.first = expert;
          codes_.second.resize(index_of(size));
          for (int64_t i = 0; i < size; i += kPiece)
            codes(expert * size + i, std::min(kPiece, size - i), codes_.second.data() + i);
        }
        for (int64_t i = 0; i < taken; ++i) {
          const int64_t stored = (col + i) * inputs_ + row % inputs_;
          out[done + i] = levels_[codes_.second[index_of(stored)]] *
                          byte_levels_[scale_code(expert * size + stored)];
        }
      });
}

}  // namespace trimtab
