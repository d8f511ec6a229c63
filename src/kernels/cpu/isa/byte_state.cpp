#include "ops/kinds/byte_state.h"

#include <array>

#include "kernels/cpu/isa/vector.h"

namespace trimtab::cpu::TRIMTAB_ISA {
namespace {

constexpr int64_t kBlock = ops::ByteState::kBlock;

/// Calls body(values, codes, largest) for each block.
void for_blocks(const auto& call, const auto& body) {
  parallel_ranges(call.values.cols / kBlock, kBlock, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) {
      float* words = call.words.template row<float>(0) + i * ops::ByteState::kWords;
      body(call.values.template row<float>(0) + i * kBlock, reinterpret_cast<std::uint8_t*>(words),
           words[kBlock / 4]);
    }
  });
}

void encode(const CallOf<ops::EncodeState>& call) {
  const bool is_signed = call.attrs == ByteCode::Signed;
  for_blocks(call, [=](const float* values, std::uint8_t* codes, float& largest) {
    Vec tops(0);
    for (int64_t j = 0; j < kBlock; j += kLanes)
      tops = at::vec::maximum(tops, Vec::loadu(values + j).abs());
    largest = largest_lane(tops);
    const Vec divisor(largest > 0 ? largest : 1);
    std::array<float, kBlock> levels;  // NOLINT(cppcoreguidelines-pro-type-member-init)
    for (int64_t j = 0; j < kBlock; j += kLanes) {
      const Vec x = Vec::loadu(values + j);
      const Vec root = (x.abs() / divisor).sqrt();
      const Vec level = is_signed ? Vec::blendv(root, root.neg(), x < Vec(0)) * Vec(127) + Vec(127)
                                  : at::vec::maximum(root.sqrt() * Vec(255), x.gt(Vec(0)));
      level.round().store(levels.data() + j);
    }
    std::ranges::transform(levels, codes, [](float x) { return static_cast<std::uint8_t>(x); });
  });
}

void decode(const CallOf<ops::DecodeState>& call) {
  const bool is_signed = call.attrs == ByteCode::Signed;
  for_blocks(call, [=](float* values, const std::uint8_t* codes, float largest) {
    std::copy_n(codes, kBlock, values);
    for (int64_t j = 0; j < kBlock; j += kLanes) {
      const Vec code = Vec::loadu(values + j);
      const Vec x = is_signed ? (code - Vec(127)) / Vec(127) : code * code / Vec(255 * 255);
      (x * x.abs() * Vec(largest)).store(values + j);
    }
  });
}

}  // namespace

void add_byte_state_kernels(KernelSet& set) {
  set.add<ops::EncodeState>(encode);
  set.add<ops::DecodeState>(decode);
}

}  // namespace trimtab::cpu::TRIMTAB_ISA
