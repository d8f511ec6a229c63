#include "checkpoint/nf4_tensor.h"

#include <cmath>
#include <nlohmann/json.hpp>
#include <numeric>

#include "core/text.h"
#include "kernels/cpu/parallel.h"
#include "trimtab/error.h"

namespace trimtab {
namespace {

constexpr int64_t kBlock = 64;
constexpr int64_t kNestedBlock = 256;  ///< Of blocks.
constexpr int64_t kPiece = 256 * 1024;
constexpr std::uint8_t kZero = 7;

constexpr std::array<float, 16> kNf4Levels = {
    -1.F,          -0.696192801F, -0.525073051F,  -0.394917488F,
    -0.284441382F, -0.18477343F,  -0.0910500363F, 0.F,
    0.0795802996F, 0.160930201F,  0.246112302F,   0.337915242F,
    0.440709829F,  0.562617004F,  0.722956836F,   1.F};
/// In ascending order, which bitsandbytes' codes are not.
constexpr std::array<float, 16> kFp4Levels = {
    -1, -8.F / 12,    -6.F / 12, -4.F / 12, -3.F / 12, -2.F / 12, -0.0625F / 12, 0,
    0,  0.0625F / 12, 2.F / 12,  3.F / 12,  4.F / 12,  6.F / 12,  8.F / 12,      1};

std::string state_of(const TensorFiles& files, const std::string& name) {
  const std::string state = name + ".quant_state.bitsandbytes__";
  return state + (files.contains(state + "fp4") ? "fp4" : "nf4");
}

/// 0, 1, and for i up to 6, ±10^(i - 6) times the midpoints of 2^i equal parts of [0.1, 1].
std::array<float, 256> dynamic_levels() {
  std::array<float, 256> levels{0, 1};
  std::size_t next = 2;
  for (int i = 0; i < 7; ++i) {
    const double parts = std::ldexp(1, i);
    for (int part = 0; part < static_cast<int>(parts); ++part) {
      const auto level =
          static_cast<float>(std::pow(10, i - 6) * (0.1 + 0.9 * (part + 0.5) / parts));
      levels[next++] = level;
      levels[next++] = -level;
    }
  }
  std::ranges::sort(levels);
  return levels;
}

/// A tie goes to the lower level.
template <std::size_t N>
std::uint8_t nearest(const std::array<float, N>& levels, float value) {
  int code = 0;
  for (std::size_t i = 0; i + 1 < N; ++i)
    code += static_cast<int>(value > (levels[i] + levels[i + 1]) / 2);
  return static_cast<std::uint8_t>(code);
}

/// A NaN is passed on, so that it reaches the loss.
float largest_size(const float* values, int64_t count) {
  float largest = 0;
  for (int64_t i = 0; i < count; ++i) largest = std::max(largest, std::abs(values[i]));
  return std::any_of(values, values + count, [](float x) { return std::isnan(x); }) ? NAN : largest;
}

float inverse(float largest) { return 1 / std::max(largest, 1e-38F); }

template <class T>
std::vector<T> read_all(const TensorFiles& files, const std::string& name, int64_t count) {
  std::vector<T> values(static_cast<std::size_t>(count));
  const auto bytes = count * static_cast<int64_t>(sizeof(T));
  files.raw(name, bytes).read(0, bytes, values.data());
  return values;
}

template <class T>
const T& at(const std::vector<T>& values, int64_t index) {
  return values[static_cast<std::size_t>(index)];
}

}  // namespace

Nf4Tensor::Nf4Tensor(Values values, int64_t size, Quantisation kind, std::optional<Cut> part)
    : values_(std::move(values)) {
  levels_ = is_fp4(kind) ? kFp4Levels : kNf4Levels;
  zero_code_ = kZero;
  run_ = kBlock;
  if (part) {
    first_ = part->first - part->first % (kBlock * kNestedBlock);
    size = std::min(size, round_up(part->first + part->count, kBlock * kNestedBlock)) - first_;
  }
  maxima_.resize(index_of(ceil_div(size, kBlock)));
  std::vector<float> piece(static_cast<std::size_t>(std::min(kPiece, size)));
  for (int64_t first = 0; first < size; first += kPiece) {
    const int64_t count = std::min(kPiece, size - first);
    values_(first_ + first, count, piece.data());
    cpu::parallel_ranges(ceil_div(count, kBlock), kBlock, [&](int64_t begin, int64_t end) {
      for (int64_t i = begin * kBlock; i < end * kBlock; i += kBlock) {
        maxima_[static_cast<std::size_t>((first + i) / kBlock)] =
            largest_size(piece.data() + i, std::min(kBlock, count - i));
      }
    });
  }
  if (is_nested(kind)) nest(/*with_offset=*/!part);
}

void Nf4Tensor::nest(bool with_offset) {
  const int64_t blocks = std::ssize(maxima_);
  byte_levels_ = dynamic_levels();
  if (with_offset)
    offset_ = static_cast<float>(std::reduce(maxima_.begin(), maxima_.end(), 0.0) /
                                 static_cast<double>(blocks));
  for (int64_t first = 0; first < blocks; first += kNestedBlock) {
    std::array<float, kNestedBlock> centred{};
    const int64_t count = std::min(kNestedBlock, blocks - first);
    std::transform(maxima_.begin() + first, maxima_.begin() + first + count, centred.begin(),
                   [&](float largest) { return largest - offset_; });
    const float factor = inverse(nested_scales_.emplace_back(largest_size(centred.data(), count)));
    for (int64_t i = 0; i < count; ++i)
      nested_codes_.push_back(nearest(byte_levels_, centred[static_cast<std::size_t>(i)] * factor));
  }
}

std::vector<std::string> Nf4Tensor::companions(const TensorFiles& files, const std::string& name) {
  const std::string state = state_of(files, name);
  if (!files.contains(state)) return {};
  return {state, name + ".absmax", name + ".quant_map", name + ".nested_absmax",
          name + ".nested_quant_map"};
}

Nf4Tensor::Nf4Tensor(const TensorFiles& files, const std::string& name,
                     const std::vector<int64_t>& shape)
    : stored_codes_(files.raw(name, ceil_div(shape.front() * shape.back(), 2))) {
  const std::string of_state = state_of(files, name);
  zero_code_ = of_state.ends_with("fp4") ? 0 : kZero;
  run_ = kBlock;
  constexpr int64_t kLongestState = 4096;
  const std::vector<char> text =
      read_all<char>(files, of_state, std::min(files.raw(of_state).bytes, kLongestState));
  const auto state = nlohmann::json::parse(text, nullptr, /*allow_exceptions=*/false);
  const auto says = [&](const char* key, const nlohmann::json& value) {
    return state.contains(key) && state.at(key) == value;
  };
  const bool is_nested = state.contains("nested_offset");
  if (!says("shape", shape) || !says("blocksize", kBlock) ||
      (is_nested &&
       !(says("nested_blocksize", kNestedBlock) && state.at("nested_offset").is_number()))) {
    throw InputError(cat(stored_codes_.file->path(), ": ", name,
                         " is not quantised in blocks of 64 ",
                         "with the shape that the config implies; use the original weights"));
  }
  const int64_t blocks = ceil_div(shape.front() * shape.back(), kBlock);
  std::ranges::copy(read_all<float>(files, name + ".quant_map", 16), levels_.begin());
  if (!is_nested) {
    maxima_ = read_all<float>(files, name + ".absmax", blocks);
    return;
  }
  std::ranges::copy(read_all<float>(files, name + ".nested_quant_map", 256), byte_levels_.begin());
  nested_codes_ = read_all<std::uint8_t>(files, name + ".absmax", blocks);
  nested_scales_ = read_all<float>(files, name + ".nested_absmax", ceil_div(blocks, kNestedBlock));
  offset_ = state.at("nested_offset").get<float>();
}

void Nf4Tensor::codes(int64_t first, int64_t count, std::uint8_t* out) const {
  if (!values_) {
    std::vector<std::uint8_t> pairs(static_cast<std::size_t>(ceil_div(first % 2 + count, 2)));
    stored_codes_.read(first / 2, std::ssize(pairs), pairs.data());
    for (int64_t i = 0, j = first % 2; i < count; ++i, ++j)
      out[i] = j % 2 == 0 ? at(pairs, j / 2) >> 4U : at(pairs, j / 2) & 15U;
    return;
  }
  std::vector<float> values(static_cast<std::size_t>(count));
  values_(first, count, values.data());
  cpu::parallel_ranges(count, 16, [&](int64_t begin, int64_t end) {
    while (begin < end) {
      const int64_t block = (first + begin) / kBlock;
      const int64_t stop = std::min(end, (block + 1) * kBlock - first);
      const float factor = inverse(at(maxima_, block - first_ / kBlock));
      for (; begin < stop; ++begin) out[begin] = nearest(levels_, at(values, begin) * factor);
    }
  });
}

float Nf4Tensor::outer_scale(int64_t element) const {
  const int64_t block = (element - first_) / kBlock;
  return nested() ? at(nested_scales_, block / kNestedBlock) : at(maxima_, block);
}

std::uint8_t Nf4Tensor::scale_code(int64_t element) const {
  return at(nested_codes_, (element - first_) / kBlock);
}

}  // namespace trimtab
