// Dropout, by itself and inside the products of an adapter.

#include "kernels/cpu/isa/dropout.h"

#include <cmath>
#include <utility>

#include "kernels/cpu/isa/multiply.h"
#include "ops/kinds/lora.h"

namespace trimtab::cpu::TRIMTAB_ISA {
namespace {

/// out = mask in + addend, for a block that starts at this token and channel. `in` is fp32, or of
/// the dtype of the others.
void drop(const DropoutAttrs& attrs, const Matrix& keys, int64_t token, int64_t channel,
          const Matrix& in, const Matrix& addend, const Matrix& out) {
  for_rows(out, [&]<class T>(T, int64_t i) {
    const Mask mask(keys.row<std::uint32_t>(token + i), attrs.probability);
    const int64_t first = attrs.first_channel + channel;
    const T* extra = addend ? addend.row<T>(i) : nullptr;
    const int64_t in_stride = in.stride;
    const int64_t extra_stride = addend.stride;
    T* y = out.row<T>(i);
    const auto from = [&](const auto* x) {
      for_vectors(out.cols, [=](int64_t j, auto lanes) {
        const Vec masked = load_from_block(x + j, in_stride, lanes) * mask.at(first + j);
        store(y + j,
              extra != nullptr ? masked + load_from_block(extra + j, extra_stride, lanes) : masked,
              lanes);
      });
    };
    in.dtype == DType::F32 ? from(in.row<float>(i)) : from(in.row<T>(i));
  });
}

void apply_dropout(const CallOf<ops::Dropout>& call) {
  drop(call.attrs, call.keys, 0, 0, call.in, call.addend, call.out);
}

void split_keys(const CallOf<ops::SplitKeys>& call) {
  const std::uint32_t first = call.attrs.first_channel;
  parallel_ranges(call.out.rows, call.out.cols, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) {
      const std::uint32_t* key = call.keys.row<std::uint32_t>(i);
      for (std::uint32_t j = 0; std::cmp_less(j, call.out.cols); ++j)
        call.out.row<std::uint32_t>(i)[j] = dropout::word(key[0], key[1], first + j);
    }
  });
}

void add_noise(const CallOf<ops::AddNoise>& call) {
  for_rows(call.out, [&]<class T>(T, int64_t i) {
    const std::uint32_t* key = call.keys.row<std::uint32_t>(i);
    const auto size = static_cast<float>(*call.lengths.row<std::int32_t>(i) * call.out.cols);
    const float bound = call.attrs.alpha / std::sqrt(size);
    T* out = call.out.row<T>(i);
    for (std::uint32_t j = 0; std::cmp_less(j, call.out.cols); ++j) {
      const auto draw =
          static_cast<float>(dropout::draw(key[0], key[1], call.attrs.first_channel + j));
      out[j] = static_cast<float>(out[j]) + (draw * 0x1p-23F - 1) * bound;
    }
  });
}

/// Makes blocks of dropout(x).
auto dropped_input(const auto& call) {
  return [&call](int64_t token, int64_t channel, const Matrix& block) {
    drop(call.attrs, call.keys, token, channel,
         call.x.block(token, block.rows, channel, block.cols), {}, block);
  };
}

void lora_down(const CallOf<ops::LoraDown>& call, Bf16Method method) {
  multiply({{.a = call.x, .b = call.a, .out = call.out},
            call,
            {.transpose_b = true},
            {.tiles = call.scratch.tiles}},
           method, {.make_a = dropped_input(call), .staging = call.scratch.dropped});
}

void lora_down_backward(const CallOf<ops::LoraDownBackward>& call, Bf16Method method) {
  multiply({{.a = call.dout, .b = call.x, .addend = call.da, .out = call.da},
            call,
            {.transpose_a = true},
            {.tiles = call.scratch.tiles}},
           method, {.make_b = dropped_input(call), .staging = call.scratch.dropped});
  const auto add_to_dx = [&](int64_t token, int64_t channel, const Matrix& block) {
    const Matrix dx = call.dx.block(token, block.rows, channel, block.cols);
    drop(call.attrs, call.keys, token, channel, block, dx, dx);
  };
  multiply({{.a = call.dout, .b = call.a, .out = call.dx}, call, {}, {.tiles = call.scratch.tiles}},
           method, {.take_out = add_to_dx});
}

}  // namespace

void add_dropout_kernels(KernelSet& set) {
  set.add<ops::Dropout>(apply_dropout);
  set.add<ops::SplitKeys>(split_keys);
  set.add<ops::AddNoise>(add_noise);
  with_method(set.bf16, [&]<Bf16Method kMethod> {
    set.add<ops::LoraDown>([](const auto& call) { lora_down(call, kMethod); });
    set.add<ops::LoraDownBackward>([](const auto& call) { lora_down_backward(call, kMethod); });
  });
}

}  // namespace trimtab::cpu::TRIMTAB_ISA
