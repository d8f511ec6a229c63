// The ops that work on each token by itself, each fused into one pass over memory.

#include <cmath>

#include "core/random.h"
#include "kernels/cpu/isa/vector.h"
#include "kernels/gelu.h"

namespace trimtab::cpu::TRIMTAB_ISA {
namespace {

void apply_dropout(const Call& call) {
  constexpr int64_t kRun = 256;
  const auto [in, keys, addend, out] = call.operands<4>();
  const auto attrs = call.attrs<DropoutAttrs>();
  for_rows(in, [&]<class T>(T, int64_t i) {
    // Not captured: a load under the condition below would keep that loop scalar.
    const float kept = 1 / (1 - attrs.probability);
    const std::int32_t threshold = dropout::threshold(attrs.probability);
    const std::uint32_t low = keys.row<std::uint32_t>(i)[0];
    const std::uint32_t high = keys.row<std::uint32_t>(i)[1];
    for (int64_t first = 0; first < in.cols; first += kRun) {
      const auto count = static_cast<std::uint32_t>(std::min(kRun, in.cols - first));
      const std::uint32_t channel = attrs.first_channel + static_cast<std::uint32_t>(first);
      float mask[kRun];  // the compiler vectorises the integer loop that fills it
      for (std::uint32_t j = 0; j < count; ++j)
        mask[j] = dropout::draw(low, high, channel + j) >= threshold ? kept : 0;
      const T* x = in.row<T>(i) + first;
      const T* extra = addend ? addend.row<T>(i) + first : nullptr;
      T* y = out.row<T>(i) + first;
      for_vectors(count, [&](int64_t j, auto lanes) {
        const Vec masked = load(x + j, lanes) * load(mask + j, lanes);
        store(y + j, extra != nullptr ? masked + load(extra + j, lanes) : masked, lanes);
      });
    }
  });
}

void split_keys(const Call& call) {
  const auto [keys, out] = call.operands<2>();
  const std::uint32_t first = call.attrs<DropoutAttrs>().first_channel;
  parallel_ranges(out.rows, out.cols, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) {
      const std::uint32_t* key = keys.row<std::uint32_t>(i);
      for (std::uint32_t j = 0; j < out.cols; ++j)
        out.row<std::uint32_t>(i)[j] = dropout::word(key[0], key[1], first + j);
    }
  });
}

void transpose_heads(const Call& call) {
  const auto [in, out] = call.operands<2>();
  const auto [outer, head_dim] = call.attrs<TransposeHeadsAttrs>();
  const int64_t inner = in.cols / (outer * head_dim);
  for_rows(in, [&]<class T>(T, int64_t i) {
    for (int64_t a = 0; a < outer; ++a) {
      for (int64_t b = 0; b < inner; ++b) {
        std::copy_n(in.row<T>(i) + (a * inner + b) * head_dim, head_dim,
                    out.row<T>(i) + (b * outer + a) * head_dim);
      }
    }
  });
}

void rope_table(const Call& call) {
  const auto [positions, table] = call.operands<2>();
  const float* frequencies = call.attrs<RopeTableAttrs>().frequencies.data();
  const float scale = call.attrs<RopeTableAttrs>().scale;
  const int64_t half = table.cols / 2;
  for_rows(table, [&](auto /*type*/, int64_t i) {
    const auto position = static_cast<float>(*positions.row<std::int32_t>(i));
    float* out = table.row<float>(i);
    for (int64_t j = 0; j < half; ++j) {
      out[j] = scale * std::cos(position * frequencies[j]);
      out[half + j] = scale * std::sin(position * frequencies[j]);
    }
  });
}

void rope(const Call& call) {
  const auto [x, table] = call.operands<2>();
  const int64_t half = table.cols / 2;
  const int64_t head_dim = std::max(call.attrs<RopeAttrs>().head_dim, table.cols);
  const Vec sign(call.attrs<RopeAttrs>().inverse ? -1 : 1);
  for_rows(x, [&]<class T>(T, int64_t i) {
    const float* angles = table.row<float>(i);
    for (int64_t first = 0; first < x.cols; first += head_dim) {
      T* head = x.row<T>(i) + first;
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

void swiglu(const Call& call) {
  const auto [gate_up, out] = call.operands<2>();
  for_rows(out, [&]<class T>(T, int64_t i) {
    const T* gate = gate_up.row<T>(i);
    const T* up = gate + out.cols;
    T* y = out.row<T>(i);
    for_vectors(out.cols, [=](int64_t j, auto lanes) {
      const Vec g = load(gate + j, lanes);
      store(y + j, g * sigmoid(g) * load(up + j, lanes), lanes);
    });
  });
}

void swiglu_backward(const Call& call) {
  const auto [gate_up, dout] = call.operands<2>();
  for_rows(dout, [&]<class T>(T, int64_t i) {
    T* gate = gate_up.row<T>(i);
    T* up = gate + dout.cols;
    const T* dy = dout.row<T>(i);
    for_vectors(dout.cols, [=](int64_t j, auto lanes) {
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
void with_gate(const Call& call, const Body& body) {
  if (call.attrs<GeluAttrs>().by_tanh) {
    body(TanhGate{});
  } else {
    body(ErfGate{});
  }
}

void apply_gelu(const Call& call) {
  const auto [in, out] = call.operands<2>();
  with_gate(call, [&]<class Gate>(Gate) {
    for_rows(in, [&]<class T>(T, int64_t i) {
      const T* from = in.row<T>(i);
      T* to = out.row<T>(i);
      for_vectors(in.cols, [=](int64_t j, auto lanes) {
        const Vec x = load(from + j, lanes);
        store(to + j, x * Gate::value(x), lanes);
      });
    });
  });
}

void gelu_backward(const Call& call) {
  const auto [in, dout] = call.operands<2>();
  with_gate(call, [&]<class Gate>(Gate) {
    for_rows(in, [&]<class T>(T, int64_t i) {
      T* row = in.row<T>(i);
      const T* dy = dout.row<T>(i);
      for_vectors(in.cols, [=](int64_t j, auto lanes) {
        const Vec x = load(row + j, lanes);
        const Vec gate = Gate::value(x);
        store(row + j, load(dy + j, lanes) * (gate + x * Gate::slope(x, gate)), lanes);
      });
    });
  });
}

}  // namespace

void add_layer_kernels(KernelSet& set) {
  set[OpKind::Dropout] = apply_dropout;
  set[OpKind::SplitKeys] = split_keys;
  set[OpKind::TransposeHeads] = transpose_heads;
  set[OpKind::RopeTable] = rope_table;
  set[OpKind::Rope] = rope;
  set[OpKind::SwiGlu] = swiglu;
  set[OpKind::SwiGluBackward] = swiglu_backward;
  set[OpKind::Gelu] = apply_gelu;
  set[OpKind::GeluBackward] = gelu_backward;
}

}  // namespace trimtab::cpu::TRIMTAB_ISA
