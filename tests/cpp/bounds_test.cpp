// The bounds that kernels are held to: wide enough for rounding, and for nothing else.

#include <ATen/ops/tensor.h>

#include "kernel_harness.h"
#include "ops/kinds/activation.h"
#include "ops/kinds/convert.h"
#include "ops/kinds/head.h"
#include "ops/kinds/matmul.h"
#include "ops/kinds/norm.h"

namespace trimtab::test {
namespace {

using enum DType;

struct Case {
  Example example;
  std::string_view result;
};

std::vector<Case> cases(DType dtype) {
  constexpr int64_t kRows = 100;
  const auto x = [&] { return tokens(kRows, 64, dtype); };
  const Operand ends = integers(at::tensor({30, 100}).unsqueeze(1), Symbol::Rows);
  const AttentionAttrs four_heads{16, 70};
  const OperandsOf<ops::Attention, Operand> forward{
      .q = x(), .k = x(), .v = x(), .row_ends = ends, .out = x(), .logsumexp = tokens(kRows, 4)};
  const auto attended = check_sets<ops::Attention>(forward, four_heads, {});
  const Example backward =
      example_of<ops::AttentionBackward>(backward_of(forward, attended, x()), four_heads);
  const Operand narrow = tokens(kRows, 8, dtype);
  return {{example_of<ops::Matmul>(
               {.a = tokens(kRows, 500, dtype), .b = fixed(500, 64, dtype), .out = x()}),
           "out"},
          {example_of<ops::RmsNorm>(
               {.x = x(), .weight = fixed(1, 64), .y = x(), .rstd = tokens(kRows, 1)}, {0.01F}),
           "y"},
          {example_of<ops::LayerNormBackward>(
               {.dy = x(), .x = x(), .weight = fixed(1, 64), .rstd = tokens(kRows, 1), .dx = x()}),
           "dx"},
          {example_of<ops::Activate>({.in = x(), .up = x(), .out = x()}), "out"},
          {example_of<ops::Activate>({.in = x(), .out = x()}, {Activation::Gelu}), "out"},
          {example_of<ops::Attention>(forward, four_heads), "out"},
          {backward, "dq"},
          {backward, "dk"},
          {backward, "dv"},
          {example_of<ops::HeadLoss>({.x = narrow,
                                      .weight = fixed(300, 8, dtype),
                                      .labels = indices(kRows, 300),
                                      .losses = tokens(kRows, 1),
                                      .dx = narrow}),
           "dx"}};
}

/// Whether the widest cpu set still passes once `spoil` has changed its result.
template <class Spoil>
bool passes(const Case& test, const Spoil& spoil) {
  const Bench bench = benches().front();
  Trial trial = run_trial(bench, test.example);
  const std::size_t result = test.example.index_of(test.result);
  spoil(trial.results[result]);
  const Reference reference(test.example, Reference::narrow_dtype(bench, test.example));
  return reference.distances(bench, trial)[result].share() <= 1;
}

TEST_CASE("a planted error is caught, whether slight and everywhere or in one element") {
  seed_inputs();
  for (const auto& [dtype, slight, single] : {std::tuple{F32, 1e-5, 1e-4}, {BF16, 2e-2, 1e-1}}) {
    for (const Case& test : cases(dtype)) {
      INFO(std::string(name_of(dtype)), " ", std::string(test.example.spec->name), " ",
           std::string(test.result));
      CHECK(passes(test, [](const at::Tensor&) {}));
      CHECK(!passes(test, [&](const at::Tensor& y) { y.mul_(1 + slight); }));
      CHECK(!passes(test, [&](const at::Tensor& y) { y[77][5].add_(y.abs().max() * single); }));
      CHECK(!passes(test, [](const at::Tensor& y) { y[77][5].fill_(NAN); }));
    }
  }
}

TEST_CASE("a narrow result must be rounded to the nearest") {
  seed_inputs();
  const Case convert{example_of<ops::Convert>({.in = tokens(9, 8), .out = tokens(9, 8, BF16)}),
                     "out"};
  const at::Tensor cut = convert.example["in"].values.view(at::kInt).bitwise_and(-65536);
  CHECK(!passes(convert, [&](const at::Tensor& y) { y.copy_(cut.view(at::kFloat)); }));
}

TEST_CASE("a bound allows for cancellation") {
  // With nearly equal values, the gradient of the scores is a small difference of large numbers.
  seed_inputs();
  const Operand ends = integers(at::tensor({2}).unsqueeze(1), Symbol::Rows);
  const Operand v = tokens(2, 16);
  v.values[1].copy_(v.values[0] + 1e-4 * v.values[1]);
  const auto x = [] { return tokens(2, 16); };
  const OperandsOf<ops::Attention, Operand> forward{
      .q = x(), .k = x(), .v = v, .row_ends = ends, .out = x(), .logsumexp = tokens(2, 1)};
  const AttentionAttrs attrs{16, 2};
  const auto operands = backward_of(forward, check_sets<ops::Attention>(forward, attrs), x());
  const at::Tensor dq = check_sets<ops::AttentionBackward>(operands, attrs).dq;
  CHECK(relative_error(run_op<ops::AttentionBackward>(aten_bench(), operands, attrs).dq, dq) >
        3e-6);
}

}  // namespace
}  // namespace trimtab::test
