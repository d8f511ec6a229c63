#include "checkpoint/packed_tensor.h"

#include <cstring>
#include <vector>

namespace trimtab {

float PackedTensor::scale(int64_t element) const {
  if (!nested()) return outer_scale(element);
  return byte_levels_[scale_code(element)] * outer_scale(element) + offset_;
}

void PackedTensor::dequantise(int64_t first, int64_t count, float* out) const {
  std::vector<std::uint8_t> found(index_of(count));
  codes(first, count, found.data());
  const float* levels = format() == PackedFormat::Fp8 ? byte_levels_.data() : levels_.data();
  for (int64_t i = 0; i < count;) {
    const float factor = scale(first + i);
    for (const int64_t end = std::min(count, round_up(first + i + 1, run_) - first); i < end; ++i)
      out[i] = levels[found[index_of(i)]] * factor;
  }
}

void PackedTensor::pack(const Parameter& parameter, int box, int64_t first_word, int64_t words,
                        void* out) const {
  constexpr int64_t kPiece = int64_t{128} * 1024;
  const PackedLayout layout = parameter.packed.value_or(PackedLayout{});
  const Cut rows = parameter.rows.of(box);
  const Cut cols = parameter.cols.of(box);
  const int64_t room = parameter.cols.size;
  const int64_t width = parameter.shape.back();
  // Padding takes the scales of what lies before it.
  const auto in_tensor = [&](int64_t i) {
    return (rows.first + std::min(i / room, rows.count - 1)) * width + cols.first +
           std::min(i % room, cols.count - 1);
  };
  // Calls body(from, to, address) for the wanted ones of `count` items that start at a word.
  const auto section = [&]<class T>(T, int64_t start, int64_t count, const auto& body) {
    constexpr int64_t kPerWord = 4 / sizeof(T);
    const int64_t from = std::max<int64_t>(0, first_word - start) * kPerWord;
    const int64_t to = std::min(count, (first_word + words - start) * kPerWord);
    if (from < to) body(from, to, static_cast<T*>(out) + (start - first_word) * kPerWord + from);
  };
  const auto fill = [&]<class T>(T type, int64_t start, int64_t count, const auto& item) {
    section(type, start, count, [&](int64_t from, int64_t to, T* address) {
      for (int64_t i = from; i < to; ++i) *address++ = item(i);
    });
  };

  std::memset(out, 0, static_cast<std::size_t>(words) * 4);
  fill(float{}, PackedLayout::kLevels, 16, [&](int64_t i) { return levels_.begin()[i]; });
  fill(float{}, PackedLayout::kByteLevels, 256, [&](int64_t i) { return byte_levels_.begin()[i]; });
  fill(float{}, PackedLayout::kOffset, 1, [&](int64_t) { return offset_; });
  const int64_t per_byte = layout.byte_codes() ? 1 : 2;
  section(std::uint8_t{}, PackedLayout::kCodes, layout.code_bytes(),
          [&](int64_t from, int64_t to, std::uint8_t* address) {
            std::vector<std::uint8_t> found;
            for (; from < to; from += kPiece) {
              const int64_t count = per_byte * std::min(kPiece, to - from);
              found.assign(index_of(count), zero_code_);
              for (int64_t done = 0; done < count;) {
                const int64_t i = per_byte * from + done;
                const int64_t in_reach =
                    room == width ? rows.count * room - i : cols.count - i % room;
                const int64_t held = i / room < rows.count ? std::min(in_reach, count - done) : 0;
                if (held > 0) codes(in_tensor(i), held, found.data() + done);
                done += std::max<int64_t>(held, 1);
              }
              if (per_byte == 1) address = std::ranges::copy(found, address).out;
              for (std::size_t i = 0; per_byte == 2 && i < found.size(); i += 2)
                *address++ = static_cast<std::uint8_t>(found[i] * 16 + found[i + 1]);
            }
          });
  const auto fill_scales = [&](int64_t start, int64_t block) {
    fill(float{}, start, ceil_div(layout.elements, block),
         [&](int64_t i) { return outer_scale(in_tensor(i * block)); });
  };
  if (!nested()) {
    fill_scales(layout.scales(), layout.block);
    return;
  }
  fill(std::uint8_t{}, layout.scales(), ceil_div(layout.elements, layout.block),
       [&](int64_t i) { return scale_code(in_tensor(i * layout.block)); });
  fill_scales(layout.nested_scales(), layout.nested_block);
}

}  // namespace trimtab
