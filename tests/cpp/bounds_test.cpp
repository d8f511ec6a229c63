// The bounds that kernels are held to: wide enough for rounding, and for nothing else.

#include <ATen/ops/tensor.h>

#include "kernel_harness.h"

namespace trimtab::test {
namespace {

using enum DType;

struct Case {
  OpKind kind;
  std::vector<Operand> operands;
  Attrs attrs;
  std::size_t result;
};

std::vector<Case> cases(DType dtype) {
  constexpr int64_t kRows = 100;
  const auto x = [&] { return tokens(kRows, 64, dtype); };
  const Operand ends = integers(at::tensor({30, 100}).unsqueeze(1), Symbol::Rows);
  const AttentionAttrs four_heads{16, 70};
  const std::vector<Operand> forward{x(), x(), x(), ends, x(), tokens(kRows, 4), {}};
  const auto attended = Reference(OpKind::Attention, forward, four_heads).results();
  std::vector<Operand> backward = forward;
  backward.insert(backward.end() - 1, {x(), x(), x(), x()});
  backward[4].values = attended[4];
  backward[5].values = attended[5];
  const Operand narrow = tokens(kRows, 8, dtype);
  const std::vector<Operand> head{
      narrow, fixed(300, 8, dtype), {}, {}, indices(kRows, 300), tokens(kRows, 1), narrow, {}, {},
      {}};
  return {
      {OpKind::Matmul,
       {tokens(kRows, 500, dtype), fixed(500, 64, dtype), {}, {}, x()},
       MatmulAttrs{},
       4},
      {OpKind::RmsNorm, {x(), fixed(1, 64), x(), tokens(kRows, 1)}, NormAttrs{0.01F}, 2},
      {OpKind::LayerNormBackward, {x(), x(), fixed(1, 64), tokens(kRows, 1), {}, x(), {}}, {}, 5},
      {OpKind::SwiGlu, {tokens(kRows, 128, dtype), x()}, {}, 1},
      {OpKind::Gelu, {x(), x()}, GeluAttrs{}, 1},
      {OpKind::Attention, forward, four_heads, 4},
      {OpKind::AttentionBackward, backward, four_heads, 7},
      {OpKind::AttentionBackward, backward, four_heads, 8},
      {OpKind::AttentionBackward, backward, four_heads, 9},
      {OpKind::HeadLoss, head, HeadAttrs{}, 6}};
}

/// Whether the widest cpu set still passes once `spoil` has changed its result.
template <class Spoil>
bool passes(const Case& test, const Spoil& spoil) {
  const Bench bench = benches().front();
  Trial trial = run_trial(bench, test.kind, test.operands, test.attrs);
  spoil(trial.results[test.result]);
  const Reference reference(test.kind, test.operands, test.attrs);
  return reference.distances(bench, trial)[test.result].share() <= 1;
}

TEST_CASE("a planted error is caught, whether slight and everywhere or in one element") {
  seed_inputs();
  for (const auto& [dtype, slight, single] : {std::tuple{F32, 1e-5, 1e-4}, {BF16, 2e-2, 1e-1}}) {
    for (const Case& test : cases(dtype)) {
      INFO(std::string(name_of(dtype)), " ", std::string(spec_of(test.kind).name), " ",
           test.result);
      CHECK(passes(test, [](const at::Tensor&) {}));
      CHECK(!passes(test, [&](const at::Tensor& y) { y.mul_(1 + slight); }));
      CHECK(!passes(test, [&](const at::Tensor& y) { y[77][5].add_(y.abs().max() * single); }));
      CHECK(!passes(test, [](const at::Tensor& y) { y[77][5].fill_(NAN); }));
    }
  }
}

TEST_CASE("a narrow result must be rounded to the nearest") {
  seed_inputs();
  const Case convert{OpKind::Convert, {tokens(9, 8), tokens(9, 8, BF16)}, {}, 1};
  const at::Tensor cut = convert.operands[0].values.view(at::kInt).bitwise_and(-65536);
  CHECK(!passes(convert, [&](const at::Tensor& y) { y.copy_(cut.view(at::kFloat)); }));
}

TEST_CASE("a bound allows for cancellation") {
  // With nearly equal values, the gradient of the scores is a small difference of large numbers.
  seed_inputs();
  const Operand ends = integers(at::tensor({2}).unsqueeze(1), Symbol::Rows);
  const Operand v = tokens(2, 16);
  v.values[1].copy_(v.values[0] + 1e-4 * v.values[1]);
  const auto x = [] { return tokens(2, 16); };
  std::vector<Operand> operands{x(), x(), v, ends, x(), tokens(2, 1), {}};
  const AttentionAttrs attrs{16, 2};
  const auto forward = check_sets(OpKind::Attention, operands, attrs);
  operands.insert(operands.end() - 1, {x(), x(), x(), x()});
  operands[4].values = forward[4];
  operands[5].values = forward[5];
  const at::Tensor dq = check_sets(OpKind::AttentionBackward, operands, attrs)[7];
  CHECK(relative_error(run_op(aten_bench(), OpKind::AttentionBackward, operands, attrs)[7], dq) >
        3e-6);
}

}  // namespace
}  // namespace trimtab::test
