// The ops that work on each token by itself, each fused into one pass over memory.

#include <cmath>

#include "core/random.h"
#include "kernels/cpu/isa/vector.h"

namespace trimtab::cpu::TRIMTAB_ISA {
namespace {

void apply_dropout(const Call& call) {
  constexpr int64_t kRun = 256;
  const auto [in, keys, addend, out] = call.operands<4>();
  const auto attrs = call.attrs<DropoutAttrs>();
  const std::int32_t threshold = dropout::threshold(attrs.probability);
  const float kept = 1 / (1 - attrs.probability);
  for_rows(in, [&]<class T>(T, int64_t i) {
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

void residual(const Call& call) {
  const auto [x, bias, addend] = call.operands<3>();
  for_rows(x, [&]<class T>(T, int64_t i) {
    T* sum = x.row<T>(i);
    const float* offsets = bias.row<float>(0);
    const T* extra = addend ? addend.row<T>(i) : nullptr;
    for_vectors(x.cols, [=](int64_t j, auto lanes) {
      Vec value = load(sum + j, lanes);
      if (offsets != nullptr) value = value + load(offsets + j, lanes);
      store(sum + j, extra != nullptr ? value + load(extra + j, lanes) : value, lanes);
    });
  });
}

void rms_norm(const Call& call) {
  const auto [x, weight, y, rstd] = call.operands<4>();
  const float epsilon = call.attrs<NormAttrs>().epsilon;
  for_rows(x, [&]<class T>(T, int64_t i) {
    const T* in = x.row<T>(i);
    const float* w = weight.row<float>(0);
    T* out = y.row<T>(i);
    Vec squares(0);
    for_vectors(x.cols, [&](int64_t j, auto lanes) {
      const Vec value = load(in + j, lanes);
      squares = squares + value * value;
    });
    const float r = 1 / std::sqrt(sum_lanes(squares) / static_cast<float>(x.cols) + epsilon);
    *rstd.row<float>(i) = r;
    for_vectors(x.cols, [=](int64_t j, auto lanes) {
      store(out + j, load(in + j, lanes) * Vec(r) * load(w + j, lanes), lanes);
    });
  });
}

void residual_norm(const Call& call) {
  const auto [x, bias, addend, weight, y, rstd] = call.operands<6>();
  residual(call);
  rms_norm(call.with({x, weight, y, rstd}));
}

void rms_norm_backward(const Call& call) {
  const auto [dy, x, weight, rstd, addend, dx, dweight] = call.operands<7>();
  for_rows(x, [&]<class T>(T, int64_t i) {
    const T* in = x.row<T>(i);
    const T* d = dy.row<T>(i);
    const T* extra = addend ? addend.row<T>(i) : nullptr;
    const float* w = weight.row<float>(0);
    T* out = dx.row<T>(i);
    Vec dot(0);
    for_vectors(x.cols, [&](int64_t j, auto lanes) {
      dot = dot + load(d + j, lanes) * load(w + j, lanes) * load(in + j, lanes);
    });
    const float r = *rstd.row<float>(i);
    const Vec along(sum_lanes(dot) * r * r / static_cast<float>(x.cols));
    for_vectors(x.cols, [=](int64_t j, auto lanes) {
      const Vec result =
          (load(d + j, lanes) * load(w + j, lanes) - load(in + j, lanes) * along) * Vec(r);
      store(out + j, extra != nullptr ? result + load(extra + j, lanes) : result, lanes);
    });
  });
  if (!dweight) return;
  for_column_ranges(x, [&]<class T>(T, int64_t first, int64_t count) {
    float* total = dweight.row<float>(0) + first;
    for (int64_t i = 0; i < x.rows; ++i) {
      const T* in = x.row<T>(i) + first;
      const T* d = dy.row<T>(i) + first;
      const Vec r(*rstd.row<float>(i));
      for_vectors(count, [=](int64_t j, auto lanes) {
        store(total + j, load(total + j, lanes) + load(d + j, lanes) * load(in + j, lanes) * r,
              lanes);
      });
    }
  });
}

void rope_table(const Call& call) {
  const auto [positions, table] = call.operands<2>();
  const float* frequencies = call.attrs<RopeTableAttrs>().frequencies.data();
  const int64_t half = table.cols / 2;
  for_rows(table, [&](auto /*type*/, int64_t i) {
    const auto position = static_cast<float>(*positions.row<std::int32_t>(i));
    float* out = table.row<float>(i);
    for (int64_t j = 0; j < half; ++j) {
      out[j] = std::cos(position * frequencies[j]);
      out[half + j] = std::sin(position * frequencies[j]);
    }
  });
}

void rope(const Call& call) {
  const auto [x, table] = call.operands<2>();
  const int64_t half = table.cols / 2;
  const Vec sign(call.attrs<RopeAttrs>().inverse ? -1 : 1);
  for_rows(x, [&]<class T>(T, int64_t i) {
    const float* angles = table.row<float>(i);
    for (int64_t first = 0; first < x.cols; first += table.cols) {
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

}  // namespace

void add_layer_kernels(KernelSet& set) {
  set[OpKind::Dropout] = apply_dropout;
  set[OpKind::Residual] = residual;
  set[OpKind::RmsNorm] = rms_norm;
  set[OpKind::ResidualNorm] = residual_norm;
  set[OpKind::RmsNormBackward] = rms_norm_backward;
  set[OpKind::RopeTable] = rope_table;
  set[OpKind::Rope] = rope;
  set[OpKind::SwiGlu] = swiglu;
  set[OpKind::SwiGluBackward] = swiglu_backward;
}

}  // namespace trimtab::cpu::TRIMTAB_ISA
