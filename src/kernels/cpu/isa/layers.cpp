// The ops that work on each token by itself, each fused into one pass over memory.

#include <cmath>

#include "kernels/cpu/isa/vector.h"
#include "kernels/gelu.h"
#include "ops/kinds/gelu.h"
#include "ops/kinds/rope.h"
#include "ops/kinds/swiglu.h"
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
  const float* frequencies = call.attrs.frequencies.data();
  const float scale = call.attrs.scale;
  const int64_t half = call.table.cols / 2;
  for_rows(call.table, [&](auto /*type*/, int64_t i) {
    const auto position = static_cast<float>(*call.positions.row<std::int32_t>(i));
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

/// The exponent is capped, so that a very negative gate gives a tiny number and not a denormal.
C10_ALWAYS_INLINE Vec sigmoid(const Vec& x) {
  return Vec(1) / (Vec(1) + at::vec::clamp_max(x.neg(), Vec(64)).exp_u20());
}

void swiglu(const CallOf<ops::SwiGlu>& call) {
  for_rows(call.out, [&]<class T>(T, int64_t i) {
    const T* gate = call.gate_up.row<T>(i);
    const T* up = gate + call.out.cols;
    T* y = call.out.row<T>(i);
    for_vectors(call.out.cols, [=](int64_t j, auto lanes) {
      const Vec g = load(gate + j, lanes);
      store(y + j, g * sigmoid(g) * load(up + j, lanes), lanes);
    });
  });
}

void swiglu_backward(const CallOf<ops::SwiGluBackward>& call) {
  for_rows(call.dout, [&]<class T>(T, int64_t i) {
    T* gate = call.gate_up.row<T>(i);
    T* up = gate + call.dout.cols;
    const T* dy = call.dout.row<T>(i);
    for_vectors(call.dout.cols, [=](int64_t j, auto lanes) {
      const Vec g = load(gate + j, lanes);
      const Vec s = sigmoid(g);
      const Vec d = load(dy + j, lanes) * s;
      store(gate + j, d * load(up + j, lanes) * (Vec(1) + g * (Vec(1) - s)), lanes);
      store(up + j, d * g, lanes);
    });
  });
}

/// The factor that GELU puts on x, and its derivative.
struct TanhGate {
  static C10_ALWAYS_INLINE Vec value(const Vec& x) {
    return sigmoid(x * (Vec(gelu::kLinear) + Vec(gelu::kCubic) * x * x));
  }
  static C10_ALWAYS_INLINE Vec slope(const Vec& x, const Vec& gate) {
    return gate * (Vec(1) - gate) * (Vec(gelu::kLinear) + Vec(3 * gelu::kCubic) * x * x);
  }
};

struct ErfGate {
  /// Beyond 6, erf is 1 in fp32, and would get there through denormals.
  static C10_ALWAYS_INLINE Vec value(const Vec& x) {
    return Vec(0.5F) * (Vec(1) + at::vec::clamp(x * Vec(gelu::kErfScale), Vec(-6), Vec(6)).erf());
  }
  static C10_ALWAYS_INLINE Vec slope(const Vec& x, const Vec& /*gate*/) {
    return Vec(gelu::kPeakDensity) * exp_flushed(Vec(-0.5F) * x * x);
  }
};

template <class Body>
void with_gate(const GeluAttrs& attrs, const Body& body) {
  if (attrs.by_tanh) {
    body(TanhGate{});
  } else {
    body(ErfGate{});
  }
}

void apply_gelu(const CallOf<ops::Gelu>& call) {
  with_gate(call.attrs, [&]<class Gate>(Gate) {
    for_rows(call.in, [&]<class T>(T, int64_t i) {
      const T* from = call.in.row<T>(i);
      T* to = call.out.row<T>(i);
      for_vectors(call.in.cols, [=](int64_t j, auto lanes) {
        const Vec x = load(from + j, lanes);
        store(to + j, x * Gate::value(x), lanes);
      });
    });
  });
}

void gelu_backward(const CallOf<ops::GeluBackward>& call) {
  with_gate(call.attrs, [&]<class Gate>(Gate) {
    for_rows(call.in, [&]<class T>(T, int64_t i) {
      T* row = call.in.row<T>(i);
      const T* dy = call.dout.row<T>(i);
      for_vectors(call.in.cols, [=](int64_t j, auto lanes) {
        const Vec x = load(row + j, lanes);
        const Vec gate = Gate::value(x);
        store(row + j, load(dy + j, lanes) * (gate + x * Gate::slope(x, gate)), lanes);
      });
    });
  });
}

}  // namespace

void add_layer_kernels(KernelSet& set) {
  set.add<ops::TransposeHeads>(transpose_heads);
  set.add<ops::RopeTable>(rope_table);
  set.add<ops::Rope>(rope);
  set.add<ops::SwiGlu>(swiglu);
  set.add<ops::SwiGluBackward>(swiglu_backward);
  set.add<ops::Gelu>(apply_gelu);
  set.add<ops::GeluBackward>(gelu_backward);
}

}  // namespace trimtab::cpu::TRIMTAB_ISA
