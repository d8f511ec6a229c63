#include "kernels/experts.h"

#include <cstring>
#include <numeric>
#include <optional>

#include "kernels/cpu/isa/decoder.h"
#include "kernels/cpu/isa/gates.h"
#include "kernels/cpu/isa/multiply.h"
#include "ops/kinds/routing.h"

namespace trimtab::cpu::TRIMTAB_ISA {
namespace {

using std::int32_t;

void dispatch(const CallOf<ops::Dispatch>& call) {
  const int64_t experts = call.offsets.cols - 1;
  const int64_t slots = call.tokens.cols;
  int32_t* offsets = call.offsets.row<int32_t>(0);
  const auto for_pairs = [&](const auto& body) {
    for (int64_t i = 0; i < call.weights.rows; ++i) {
      const float* weights = call.weights.row<float>(i) + call.attrs.first_expert;
      for (int64_t e = 0, taken = 0; e < experts && taken < slots; ++e) {
        if (weights[e] == 0) continue;
        body(i, e, weights[e]);
        ++taken;
      }
    }
  };
  // offsets[e + 1] is first the expert's count, then its next row, and so at last its end.
  std::fill_n(offsets, experts + 1, 0);
  for_pairs([&](int64_t /*token*/, int64_t e, float /*weight*/) { ++offsets[e + 1]; });
  std::exclusive_scan(offsets + 1, offsets + experts + 1, offsets + 1, 0);
  std::fill_n(call.tokens.row<int32_t>(0), call.tokens.rows * slots, 0);
  std::fill_n(call.sorted.row<float>(0), call.tokens.rows * slots, 0.0F);
  for (int64_t i = 0; i < call.places.rows; ++i)
    std::fill_n(call.places.row<int32_t>(i), call.places.cols, -1);
  for_pairs([&](int64_t token, int64_t e, float weight) {
    const int32_t row = call.places.row<int32_t>(token)[call.attrs.first_expert + e] =
        offsets[e + 1]++;
    call.tokens.row<int32_t>(0)[row] = static_cast<int32_t>(token);
    call.sorted.row<float>(0)[row] = weight;
  });
}

void combine(const CallOf<ops::Combine>& call) {
  const Matrix rows = routed(call.rows, call.rows.cols / call.out.cols);
  for_rows(call.out, [&]<class T>(T, int64_t i) {
    const T* terms[RouteAttrs::kMostExperts];
    int64_t count = 0;
    for (int64_t e = 0; e < call.places.cols; ++e) {
      const int32_t row = call.places.row<int32_t>(i)[e];
      if (row >= 0) terms[count++] = rows.row<T>(row);
      if (call.unsorted)
        call.unsorted.row<float>(i)[e] = row >= 0 ? call.sorted.row<float>(0)[row] : 0;
    }
    for_vectors(call.out.cols, [&](int64_t j, auto lanes) {
      Vec sum(0);
      for (int64_t n = 0; n < count; ++n) sum = sum + load(terms[n] + j, lanes);
      store(call.out.row<T>(i) + j, sum, lanes);
    });
  });
}

/// Where an expert's product runs: on all threads, or on one with its share of the scratch.
struct Crew {
  int threads;
  int thread = 0;
  int of = 1;

  [[nodiscard]] Scratch own(const Scratch& part) const { return part.share(thread, of); }
  [[nodiscard]] ops::GemmTiles<Scratch> own(const ops::GemmTiles<Scratch>& tiles) const {
    return {own(tiles.a), own(tiles.b), own(tiles.out)};
  }
};

/// Calls body(expert, first row, rows, crew) for each that has any. A thread takes a whole expert
/// at a time, unless that has so many rows that the others would be left waiting.
void for_experts(const auto& call, const auto& body) {
  const int32_t* offsets = call.offsets.template row<int32_t>(0) + call.attrs.first;
  const int64_t experts = call.attrs.experts;
  const int64_t most = (offsets[experts] - offsets[0]) / (int64_t{4} * call.threads);
  const auto rows = [=](int64_t e) { return offsets[e + 1] - offsets[e]; };
  parallel_tasks(experts, call.threads, [&](int64_t e, int thread) {
    if (rows(e) > 0 && rows(e) <= most) body(e, offsets[e], rows(e), Crew{1, thread, call.threads});
  });
  for (int64_t e = 0; e < experts; ++e) {
    if (rows(e) > most) body(e, offsets[e], rows(e), Crew{call.threads});
  }
}

/// Fills a block from a routed row and a column on.
void gather(const RoutedRows& from, int64_t row, int64_t col, const Matrix& block) {
  for (int64_t i = 0; i < block.rows; ++i) {
    std::memcpy(block.row_block(i, 1).data,
                from.values.block(*from.tokens.row<int32_t>(row + i), 1, col, block.cols).data,
                index_of(block.cols * size_of(block.dtype)));
  }
}

void grouped_matmul(const CallOf<ops::GroupedMatmul>& call, Bf16Method method) {
  const GroupedAttrs& attrs = call.attrs;
  const RoutedRows a = RoutedRows::of(call.a, call.tokens, attrs.slots);
  const Matrix out = routed(call.out, attrs.slots);
  const Matrix addend = routed(call.addend, attrs.slots);
  const int64_t depth = a.values.cols;
  const int64_t lines = attrs.transpose_b ? out.cols : depth;
  const int64_t length = attrs.transpose_b ? depth : out.cols;
  std::optional<Decoder> decoder;
  if (call.b.dtype == DType::I32) decoder.emplace(attrs.layout, call.b);
  const MatmulAttrs product{.transpose_b = attrs.transpose_b, .alpha = attrs.alpha};
  for_experts(call, [&](int64_t e, int64_t first, int64_t rows, const Crew& crew) {
    const auto make_a = [&](int64_t row, int64_t col, const Matrix& block) {
      gather(a, first + row, col, block);
    };
    const auto make_b = [&](int64_t line, int64_t col, const Matrix& block) {
      decoder->decode_block(e * lines + line, col, length, block);
    };
    multiply(
        {{.a = a.tokens ? Matrix{nullptr, out.dtype, rows, depth} : a.values.row_block(first, rows),
          .b = decoder ? Matrix{.dtype = out.dtype} : in_stack(call.b, e, lines, length),
          .addend = addend.row_block(first, rows),
          .out = out.row_block(first, rows)},
         {.threads = crew.threads},
         product,
         {.tiles = crew.own(call.scratch.tiles)}},
        method,
        {.make_a = a.tokens ? BlockFunction(make_a) : nullptr,
         .make_b = decoder ? BlockFunction(make_b) : nullptr,
         .staging = crew.own(call.scratch.picked)});
  });
}

void grouped_gradient(const CallOf<ops::GroupedGradient>& call, Bf16Method method) {
  const RoutedRows a = RoutedRows::of(call.a, call.a_tokens, call.attrs.slots);
  const RoutedRows b = RoutedRows::of(call.b, call.b_tokens, call.attrs.slots);
  const MatmulAttrs product{.transpose_a = true, .alpha = call.attrs.alpha};
  for_experts(call, [&](int64_t e, int64_t first, int64_t rows, const Crew& crew) {
    const Matrix total = in_stack(call.total, e, a.values.cols, b.values.cols);
    for (int64_t done = 0; done < rows; done += ops::GroupedBlock::kRows) {
      const int64_t count = std::min(ops::GroupedBlock::kRows, rows - done);
      const auto block = [&](const RoutedRows& from, const Scratch& part) {
        if (!from.tokens) return from.values.row_block(first + done, count);
        const Matrix copy = crew.own(part).matrix(count, from.values.cols, from.values.dtype);
        gather(from, first + done, 0, copy);
        return copy;
      };
      multiply({{.a = block(a, call.scratch.a),
                 .b = block(b, call.scratch.b),
                 .addend = total,
                 .out = total},
                {.threads = crew.threads},
                product,
                {.tiles = crew.own(call.scratch.tiles)}},
               method);
    }
  });
}

/// A vector of a row's gates and ups, with what the op makes of them and its derivatives.
struct Unit {
  Vec value;
  Vec by_gate;
  Vec by_up;
};

template <class Gate>
struct Halves {
  int64_t width;

  template <class T>
  C10_ALWAYS_INLINE Unit at(const T* row, int64_t j, auto lanes) const {
    const Vec x = load(row + j, lanes);
    const Vec up = load(row + width + j, lanes);
    const Vec gate = Gate::value(x);
    return {x * gate * up, (gate + x * Gate::slope(x, gate)) * up, x * gate};
  }
  template <class T>
  C10_ALWAYS_INLINE void put(T* row, int64_t j, int lanes, const Vec& gate, const Vec& up) const {
    store(row + j, gate, lanes);
    store(row + width + j, up, lanes);
  }
};

struct Clamped {
  float limit;
  float alpha;

  template <class T, class Lanes>
  C10_ALWAYS_INLINE Unit at(const T* row, int64_t j, Lanes lanes) const {
    const auto half = [&](int skipped) {
      if constexpr (std::is_same_v<Lanes, Whole>) {
        return load(row + 2 * j + skipped, lanes);
      } else {
        return load(row + 2 * j + skipped, std::clamp(2 * lanes - skipped, 0, kLanes));
      }
    };
    const auto [raw, raw_up] = at::vec::deinterleave2(half(0), half(kLanes));
    const Vec x = at::vec::clamp_max(raw, Vec(limit));
    const Vec up = at::vec::clamp(raw_up, Vec(-limit), Vec(limit)) + Vec(1);
    const Vec gate = sigmoid(x * Vec(alpha));
    const Vec slope = gate * (Vec(1) + x * Vec(alpha) * (Vec(1) - gate));
    return {x * gate * up, Vec::blendv(slope * up, Vec(0), raw > Vec(limit)),
            Vec::blendv(x * gate, Vec(0), raw_up.abs() > Vec(limit))};
  }
  template <class T>
  C10_ALWAYS_INLINE void put(T* row, int64_t j, int lanes, const Vec& gate, const Vec& up) const {
    const auto [first, second] = at::vec::interleave2(gate, up);
    store(row + 2 * j, first, std::min(2 * lanes, kLanes));
    if (2 * lanes > kLanes) store(row + 2 * j + kLanes, second, 2 * lanes - kLanes);
  }
};

/// Calls body(form, row of gate_up, its number) for the routed rows that there are.
void for_units(const auto& call, const auto& body) {
  const Matrix all = routed(call.gate_up, call.sorted.cols);
  const Matrix rows =
      all.row_block(0, call.offsets.template row<int32_t>(0)[call.offsets.cols - 1]);
  const auto in = [&](const auto& form) {
    for_rows(rows, [&]<class T>(T, int64_t i) { body(form, rows.row<T>(i), i); });
  };
  if (call.attrs.limit > 0) {
    in(Clamped{call.attrs.limit, call.attrs.alpha});
  } else {
    with_gate(call.attrs.function, [&]<class Gate>(Gate) { in(Halves<Gate>{all.cols / 2}); });
  }
}

void expert_activation(const CallOf<ops::ExpertActivation>& call) {
  const Matrix out = routed(call.out, call.sorted.cols);
  for_units(call, [&]<class T>(const auto& form, T* row, int64_t i) {
    const Vec weight(call.sorted.row<float>(0)[i]);
    for_vectors(out.cols, [&, to = out.row<T>(i)](int64_t j, auto lanes) {
      store(to + j, form.at(row, j, lanes).value * weight, lanes);
    });
  });
}

void expert_activation_backward(const CallOf<ops::ExpertActivationBackward>& call) {
  const Matrix dout = routed(call.dout, call.sorted.cols);
  for_units(call, [&]<class T>(const auto& form, T* row, int64_t i) {
    const Vec weight(call.sorted.row<float>(0)[i]);
    Vec sum(0);
    for_vectors(dout.cols, [&, from = dout.row<T>(i)](int64_t j, auto lanes) {
      const Unit unit = form.at(row, j, lanes);
      const Vec d = load(from + j, lanes);
      sum = sum + d * unit.value;
      form.put(row, j, lanes, d * weight * unit.by_gate, d * weight * unit.by_up);
    });
    call.dsorted.row<float>(0)[i] = sum_lanes(sum);
  });
}

void resize_rows(const CallOf<ops::ResizeRows>& call) {
  const int64_t rows = std::min(call.in.rows, call.out.rows);
  convert(call.in.row_block(0, rows), call.out.row_block(0, rows));
  for (int64_t i = rows; i < call.out.rows; ++i)
    std::memset(call.out.row_block(i, 1).data, 0,
                index_of(call.out.cols * size_of(call.out.dtype)));
}

}  // namespace

void add_expert_kernels(KernelSet& set) {
  set.add<ops::Dispatch>(dispatch);
  set.add<ops::Combine>(combine);
  set.add<ops::ExpertActivation>(expert_activation);
  set.add<ops::ExpertActivationBackward>(expert_activation_backward);
  set.add<ops::ResizeRows>(resize_rows);
  with_method(set.bf16, [&]<Bf16Method kMethod> {
    set.add<ops::GroupedMatmul>([](const auto& call) { grouped_matmul(call, kMethod); });
    set.add<ops::GroupedGradient>([](const auto& call) { grouped_gradient(call, kMethod); });
  });
}

}  // namespace trimtab::cpu::TRIMTAB_ISA
