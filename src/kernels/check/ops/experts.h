#pragma once

#include <ATen/ops/cat.h>
#include <ATen/ops/zeros.h>

#include "kernels/check/ops/activation.h"
#include "kernels/check/ops/dequantize.h"
#include "kernels/check/ops/routing.h"
#include "ops/kinds/experts.h"

namespace trimtab::checks {

inline void dispatch(Formula& f) {
  const int64_t first = f.attrs<DispatchAttrs>().first_expert;
  const int64_t experts = f.values("offsets").size(1) - 1;
  const at::Tensor weights = f.in("weights").value;
  const at::Tensor offsets = weights.new_zeros({experts + 1});
  const at::Tensor tokens = weights.new_zeros({f.values("tokens").numel()});
  const at::Tensor sorted = tokens.clone();
  const at::Tensor places = weights.new_full(weights.sizes(), -1);
  for (int64_t e = 0, row = 0; e < experts; ++e) {
    const at::Tensor own = weights.select(1, first + e).nonzero().squeeze(1);
    const int64_t count = own.size(0);
    tokens.narrow(0, row, count).copy_(own);
    sorted.narrow(0, row, count).copy_(weights.select(1, first + e).index_select(0, own));
    places.select(1, first + e).index_copy_(0, own, index_range(row, row + count).to(at::kDouble));
    offsets[e + 1] = row += count;
  }
  for (const auto& [name, values] :
       {std::pair{"offsets", offsets}, {"tokens", tokens}, {"sorted", sorted}, {"places", places}})
    f.write(name, Exact::given(values));
}

/// With a row for each slot, or gathered by the tokens if the op has those.
inline at::Tensor routed_rows(const Formula& f, const char* name, int64_t slots,
                              const char* tokens = "") {
  const at::Tensor values = f.in(name).value;
  if (f.has(tokens)) return values.index_select(0, f.values(tokens).flatten().to(at::kLong));
  return values.reshape({values.size(0) * slots, values.size(1) / slots});
}

inline void combine(Formula& f) {
  const int64_t slots = f.values("rows").size(1) / f.values("out").size(1);
  const at::Tensor places = f.values("places").to(at::kLong);
  const auto picked = [&](const at::Tensor& rows) {
    return rows.index({places.clamp_min(0)}) * places.ge(0).unsqueeze(2);
  };
  f.write("out", row_sum(Exact::given(picked(routed_rows(f, "rows", slots)).mT())));
  if (f.has("unsorted")) f.write("unsorted", Exact::given(picked(routed_rows(f, "sorted", slots))));
}

inline void grouped(Formula& f) {
  const auto& attrs = f.attrs<GroupedAttrs>();
  const auto start = [&](int64_t e) {
    return f.values("offsets")[0][attrs.first + e].item<int64_t>();
  };
  const auto own = [&](const at::Tensor& rows, int64_t e) {
    return Exact::given(rows.slice(0, start(e), start(e + 1)));
  };
  std::vector<Exact> parts;
  if (f.is<ops::GroupedGradient>()) {
    const at::Tensor a = routed_rows(f, "a", attrs.slots, "a_tokens");
    const at::Tensor b = routed_rows(f, "b", attrs.slots, "b_tokens");
    const at::Tensor total = f.values("total").reshape({attrs.experts, a.size(1), b.size(1)});
    for (int64_t e = 0; e < attrs.experts; ++e) {
      parts.push_back((Terms::of(own(a, e).transposed(), own(b, e) * attrs.alpha) +
                       Terms::of(Exact::given(total[e])))
                          .total());
    }
    f.write("total", joined(parts, 0));
    return;
  }
  const at::Tensor a = routed_rows(f, "a", attrs.slots, "tokens");
  const at::Tensor before = routed_rows(f, f.has("addend") ? "addend" : "out", attrs.slots);
  const Exact stack =
      f.dtype("b") == DType::I32 ? unpacked(f.values("b"), attrs.layout) : f.in("b");
  // It counts as rounded, which gives the same for a set that multiplies in fp32.
  const Exact b = (f.dtype("b") == DType::I32 ? stack.kept_as(f.dtype("a")) : stack)
                      .moved([&](const at::Tensor& t) {
                        return attrs.transpose_b ? t.reshape({attrs.experts, -1, a.size(1)}).mT()
                                                 : t.reshape({attrs.experts, a.size(1), -1});
                      });
  parts.push_back(Exact::given(before.slice(0, 0, start(0))));
  for (int64_t e = 0; e < attrs.experts; ++e) {
    const Terms terms =
        Terms::of(own(a, e) * attrs.alpha, b.moved([=](const at::Tensor& t) { return t[e]; }));
    parts.push_back((f.has("addend") ? terms + Terms::of(own(before, e)) : terms).total());
  }
  parts.push_back(Exact::given(before.slice(0, start(attrs.experts))));
  f.write("out", joined(parts, 0));
}

/// All slots are taken in its cases.
inline void expert_activation(Formula& f) {
  const auto [function, limit, alpha] = f.attrs<ExpertActivationAttrs>();
  const int64_t slots = f.values("sorted").size(1);
  const at::Tensor rows = routed_rows(f, "gate_up", slots);
  const at::Tensor both = limit > 0 ? rows.unflatten(1, {-1, 2}).mT() : rows.unflatten(1, {2, -1});
  const at::Tensor x = both.select(1, 0);
  Exact up = Exact::given(both.select(1, 1));
  auto [value, slope] = activated(Exact::given(x), function);
  Exact by_up = value;
  if (limit > 0) {
    std::tie(value, slope) = activated(Exact::given(x.clamp_max(limit)) * alpha, Activation::Silu);
    value = value * (1 / static_cast<double>(alpha));
    slope = only(slope, x.le(limit));
    by_up = only(value, up.value.abs().le(limit));
    up = Exact::given(up.value.clamp(-limit, limit)) + 1;
  }
  const Exact weights = Exact::given(routed_rows(f, "sorted", slots));
  if (f.is<ops::ExpertActivation>()) {
    f.write("out", value * up * weights);
    return;
  }
  const Exact d = Exact::given(routed_rows(f, "dout", slots));
  const auto stacked = [=](const at::Tensor& t) { return t.unsqueeze(limit > 0 ? 2 : 1); };
  f.write("dsorted", row_sum(d * value * up));
  f.write("gate_up",
          joined({(d * weights * slope * up).moved(stacked), (d * weights * by_up).moved(stacked)},
                 limit > 0 ? 2 : 1));
}

inline void resize_rows(Formula& f) {
  const at::Tensor in = f.in("in").value;
  f.write("out", Exact::given(at::cat({in, in.new_zeros(f.values("out").sizes())})
                                  .narrow(0, 0, f.values("out").size(0))));
}

/// Tokens that go to two of six experts each, and most of them to the second.
struct RoutedCase {
  static constexpr int64_t kExperts = 6;
  static constexpr int64_t kSlots = 2;

  /// Of the experts from `first` on.
  RoutedCase(Checker& checker, int64_t first) : c(checker) {
    Operand weights = c.per_token(kExperts);
    weights.values.select(1, 1).add_(2);
    weights.values.select(1, 4).sub_(9);
    weights.values.mul_(highest(weights.values, kSlots));
    offsets = {at::zeros({1, kExperts - first + 1}, at::kInt), DType::I32};
    const auto found = c.run<ops::Dispatch>({weights, offsets, tokens, sorted, places}, {first});
    offsets.values = found.offsets;
    tokens.values = found.tokens;
    sorted.values = found.sorted;
    places.values = found.places;
  }

  [[nodiscard]] Operand rows(int64_t width, std::optional<DType> dtype = {}) const {
    Operand operand = c.tokens(kSlots * width, dtype.value_or(c.dtype));
    operand.margin = 0;
    return operand;
  }

  Checker& c;
  Operand offsets;
  Operand tokens = c.indices(1, kSlots);
  Operand sorted = rows(1, DType::F32);
  Operand places = c.indices(1, kExperts);
};

inline void expert_cases(Checker& c) {
  constexpr int64_t kSlots = RoutedCase::kSlots;
  const int64_t k = std::min<int64_t>(c.sizes.width, 712);
  const int64_t n = c.sizes.head_dim + 8;
  const RoutedCase all(c, 0);
  const Operand x = c.tokens(k);
  const Operand none;
  c.run<ops::GroupedMatmul>(
      {x, all.tokens, all.offsets, c.fixed(6 * n, k, c.dtype), none, all.rows(n)},
      {kSlots, 0, 6, /*transpose_b=*/true});
  for (const ExpertActivationAttrs& attrs :
       {ExpertActivationAttrs{}, {Activation::Silu, 1.2F, 1.7F}}) {
    c.run<ops::ExpertActivation>({all.rows(2 * n), all.sorted, all.offsets, all.rows(n)}, attrs);
    c.run<ops::ExpertActivationBackward>(
        {all.rows(2 * n), all.sorted, all.offsets, all.rows(n), all.sorted}, attrs);
  }

  const RoutedCase some(c, 1);
  const Operand y = in_place(some.rows(n));
  const auto add = [&](const Operand& b, bool transposed, const PackedLayout& layout) {
    c.run<ops::GroupedMatmul>({some.rows(k), none, some.offsets, b, y, y},
                              {kSlots, 0, 2, transposed, 0.5F, 0, layout});
  };
  add(c.fixed(2 * k, n, c.dtype), false, {});
  for (const PackedLayout& layout :
       {PackedLayout{2 * k * n, 32, 256}, {2 * k * n, 2, 0, PackedFormat::Fp8}})
    add(random_packed(layout, c.random), layout.byte_codes(), layout);
  c.run<ops::GroupedGradient>({some.rows(n), none, x, some.tokens, some.offsets, c.fixed(3 * n, k)},
                              {kSlots, 1, 3, false, 0.5F});
  c.run<ops::GroupedGradient>({x, some.tokens, some.rows(n), none, some.offsets, c.fixed(2 * k, n)},
                              {kSlots, 0, 2});
  c.run<ops::Combine>(
      {some.rows(k), some.places, some.sorted, x, c.per_token(RoutedCase::kExperts)});
  c.run<ops::ResizeRows>({x, c.fixed(c.sizes.tokens + 3, k, c.dtype)});
  c.run<ops::ResizeRows>({c.fixed(c.sizes.tokens + 3, k, c.dtype), x});
}

inline OpChecks expert_checks() {
  return {{{ops::Dispatch::kName, dispatch},
           {ops::Combine::kName, combine},
           {ops::GroupedMatmul::kName, grouped},
           {ops::GroupedGradient::kName, grouped},
           {ops::ExpertActivation::kName, expert_activation},
           {ops::ExpertActivationBackward::kName, expert_activation},
           {ops::ResizeRows::kName, resize_rows}},
          expert_cases};
}

}  // namespace trimtab::checks
