// The ops that work on each token by itself, each fused into one pass over memory.

#include <cmath>

#include "kernels/cpu/isa/gates.h"
#include "ops/kinds/activation.h"
#include "ops/kinds/rope.h"
#include "ops/kinds/scale.h"
#include "ops/kinds/transpose_heads.h"

namespace trimtab::cpu::TRIMTAB_ISA {
namespace {

void transpose_heads(const CallOf<ops::TransposeHeads>& call) {
  const auto [outer, head_dim] = call.attrs;
  const int64_t inner = call.in.cols / (outer * head_dim);
  for_rows(call.in, [&]<class T>(T, int64_t i) {
    for (int64_t a = 0; a < outer; ++a) {
      for (int64_t b = 0; b < inner; ++b) {
        std::copy_n(call.in.row<T>(i) + (a * inner + b) * head_dim, head_dim,
                    call.out.row<T>(i) + (b * outer + a) * head_dim);
      }
    }
  });
}

void rope_table(const CallOf<ops::RopeTable>& call) {
  const RopeTableAttrs& attrs = call.attrs;
  const Matrix& positions = call.positions;
  const int64_t half = call.table.cols / 2;
  for_rows(call.table, [&](auto /*type*/, int64_t i) {
    const bool is_long = call.lengths && *call.lengths.row<std::int32_t>(i) > attrs.context;
    const float* frequencies = (is_long ? attrs.long_frequencies : attrs.frequencies).data();
    const int64_t contexts =
        attrs.growth == 0 ? 0 : *positions.row<std::int32_t>(i) / attrs.context;
    const float scale = attrs.scale * (1 + attrs.growth * std::log1p(static_cast<float>(contexts)));
    const auto position = static_cast<float>(*positions.row<std::int32_t>(i));
    float* out = call.table.row<float>(i);
    for (int64_t j = 0; j < half; ++j) {
      out[j] = scale * std::cos(position * frequencies[j]);
      out[half + j] = scale * std::sin(position * frequencies[j]);
    }
  });
}

void rope(const CallOf<ops::Rope>& call) {
  const int64_t half = call.table.cols / 2;
  const int64_t head_dim = std::max(call.attrs.head_dim, call.table.cols);
  const Vec sign(call.attrs.inverse ? -1 : 1);
  for_rows(call.x, [&]<class T>(T, int64_t i) {
    const float* angles = call.table.row<float>(i);
    for (int64_t first = 0; first < call.x.cols; first += head_dim) {
      T* head = call.x.row<T>(i) + first;
      for_vectors(half, [=](int64_t j, auto lanes) {
        const Vec cos = load(angles + j, lanes);
        const Vec sin = load(angles + half + j, lanes) * sign;
        const Vec a = load(head + j, lanes);
        const Vec b = load(head + half + j, lanes);
        store(head + j, a * cos - b * sin, lanes);
        store(head + half + j, b * cos + a * sin, lanes);
      });
    }
  });
}

void scale(const CallOf<ops::Scale>& call) {
  const Vec shift(call.attrs.shift);
  for_rows(call.in, [&]<class T>(T, int64_t i) {
    const Vec factor(call.attrs.scale *
                     (call.factor ? *call.factor.row<float>(i % call.factor.rows) : 1));
    const T* in = call.in.row<T>(i);
    const T* extra = call.addend ? call.addend.row<T>(i) : nullptr;
    T* out = call.out.row<T>(i);
    for_vectors(call.in.cols, [=](int64_t j, auto lanes) {
      const Vec y = load(in + j, lanes) * factor + shift;
      store(out + j, extra != nullptr ? y + load(extra + j, lanes) : y, lanes);
    });
  });
}

void activate(const CallOf<ops::Activate>& call) {
  const bool gate_alone = call.attrs.function == Activation::Sigmoid;
  with_gate(call.attrs.function, [&]<class Gate>(Gate) {
    for_rows(call.in, [&]<class T>(T, int64_t i) {
      const T* in = call.in.row<T>(i);
      const T* up = call.up ? call.up.row<T>(i) : nullptr;
      T* out = call.out.row<T>(i);
      for_vectors(call.in.cols, [=](int64_t j, auto lanes) {
        const Vec x = load(in + j, lanes);
        const Vec y = gate_alone ? Gate::value(x) : x * Gate::value(x);
        store(out + j, up != nullptr ? y * load(up + j, lanes) : y, lanes);
      });
    });
  });
}

void activate_backward(const CallOf<ops::ActivateBackward>& call) {
  const bool gate_alone = call.attrs.function == Activation::Sigmoid;
  with_gate(call.attrs.function, [&]<class Gate>(Gate) {
    for_rows(call.in, [&]<class T>(T, int64_t i) {
      const T* in = call.in.row<T>(i);
      const T* up = call.up ? call.up.row<T>(i) : nullptr;
      const T* dout = call.dout.row<T>(i);
      T* din = call.din.row<T>(i);
      T* dup = call.dup ? call.dup.row<T>(i) : nullptr;
      for_vectors(call.in.cols, [=](int64_t j, auto lanes) {
        const Vec x = load(in + j, lanes);
        const Vec d = load(dout + j, lanes);
        const Vec gate = Gate::value(x);
        const Vec slope = gate_alone ? Gate::slope(x, gate) : gate + x * Gate::slope(x, gate);
        store(din + j, (up != nullptr ? d * load(up + j, lanes) : d) * slope, lanes);
        if (dup != nullptr) store(dup + j, d * (gate_alone ? gate : x * gate), lanes);
      });
    });
  });
}

}  // namespace

void add_layer_kernels(KernelSet& set) {
  set.add<ops::TransposeHeads>(transpose_heads);
  set.add<ops::RopeTable>(rope_table);
  set.add<ops::Rope>(rope);
  set.add<ops::Scale>(scale);
  set.add<ops::Activate>(activate);
  set.add<ops::ActivateBackward>(activate_backward);
}

}  // namespace trimtab::cpu::TRIMTAB_ISA
