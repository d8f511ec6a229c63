// What runs along the tokens of packed rows: the sets against float64, and that against autograd.

#include <ATen/ops/arange.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/conv1d.h>
#include <ATen/ops/rand.h>

#include "kernel_harness.h"
#include "kernels/check/checker.h"
#include "ops/kinds/convolution.h"
#include "ops/kinds/delta_rule.h"

namespace trimtab::test {
namespace {

/// Rows that end before, at and after the end of a chunk, and one across the aten set's spans.
std::vector<int64_t> lengths() { return {1, 64, 3, 130, 2, 65}; }
constexpr int64_t kTokens = 265;

TEST_CASE("a convolution starts anew in each row") {
  constexpr int64_t kChannels = 22;
  constexpr int64_t kTaps = 4;
  seed_inputs();
  const Operand positions = PackedRows::of(lengths()).positions;
  const Operand x = tokens(kTokens, kChannels);
  const Operand dy = tokens(kTokens, kChannels);
  const Operand weight = fixed(1, kChannels * kTaps);
  const at::Tensor in = leaf(x);
  const at::Tensor filters = leaf(weight);
  std::vector<at::Tensor> rows;
  for (const at::Tensor& row : in.split_with_sizes(lengths())) {
    const at::Tensor padded = at::conv1d(row.t(), filters.view({kChannels, 1, kTaps}), {}, 1,
                                         at::IntArrayRef{kTaps - 1}, 1, kChannels);
    rows.push_back(padded.t().narrow(0, 0, row.size(0)));
  }
  const at::Tensor y = at::cat(rows);
  y.mul(wide(dy)).sum().backward();
  check_close(check_sets<ops::Convolution>({x, positions, weight, {}, x}).out, y);
  check_close(check_sets<ops::Convolution>({dy, positions, weight, {}, x}, {true}).out, in.grad());
  check_close(check_sets<ops::ConvolutionGradient>({x, positions, dy, weight}).dweight,
              filters.grad() + wide(weight));
}

struct Rule {
  static constexpr int64_t kHeads = 4;
  static constexpr int64_t kKeyDim = 20;
  static constexpr int64_t kValueDim = 70;
  static constexpr DeltaRuleAttrs kAttrs{kKeyDim, 130};

  /// The heads forget at rates from hardly at all to at once. Their keys are much alike.
  explicit Rule(DType dtype)
      : q(tokens(kTokens, 2 * kKeyDim, dtype)),
        k(tokens(kTokens, 2 * kKeyDim, dtype)),
        v(tokens(kTokens, kHeads * kValueDim, dtype)) {
    const at::Tensor keys = k.values.add_(1).view({-1, kKeyDim});
    keys.div_(keys.norm(2, 1, /*keepdim=*/true));
    beta.values = at::rand({kTokens, kHeads});
    log_decay.values = at::rand({kTokens, kHeads});
    for (int64_t head = 0; const double rate : {-0.001, -0.1, -2.0, -12.0})
      log_decay.values.select(1, head++).mul_(rate);
  }

  [[nodiscard]] OperandsOf<ops::DeltaRule, Operand> forward() const {
    return {q, k, v, log_decay, beta, rows.positions, rows.ends, v};
  }

  Operand q;
  Operand k;
  Operand v;
  Operand log_decay = tokens(kTokens, kHeads);
  Operand beta = tokens(kTokens, kHeads);
  PackedRows rows = PackedRows::of(lengths());
};

TEST_CASE("the delta rule in chunks is the delta rule token by token") {
  seed_inputs();
  for (const DType dtype : {DType::F32, DType::BF16}) {
    const Rule r(dtype);
    const Operand dout = tokens(kTokens, Rule::kHeads * Rule::kValueDim, dtype);
    const at::Tensor out = check_sets<ops::DeltaRule>(r.forward(), Rule::kAttrs).out;
    const auto back =
        check_sets<ops::DeltaRuleBackward>({r.q, r.k, r.v, r.log_decay, r.beta, r.rows.positions,
                                            r.rows.ends, dout, r.q, r.k, r.v, r.beta, r.beta},
                                           Rule::kAttrs);
    if (dtype != DType::F32) continue;

    const std::array in{leaf(r.q), leaf(r.k), leaf(r.v), leaf(r.log_decay), leaf(r.beta)};
    const auto of_keys = [](const at::Tensor& x) {
      return x.view({2, 1, -1}).repeat_interleave(2, 0);
    };
    std::vector<at::Tensor> outs;
    at::Tensor state = wide(fixed(Rule::kKeyDim, Rule::kValueDim));
    for (int64_t i = 0; i < kTokens; ++i) {
      const at::Tensor key = of_keys(in[1][i]);
      state = state * in[3][i].exp().view({-1, 1, 1}) * r.rows.positions.values[i].gt(0);
      const at::Tensor error = in[2][i].view({Rule::kHeads, 1, -1}) - key.matmul(state);
      state = state + key.mT() * error * in[4][i].view({-1, 1, 1});
      outs.push_back(of_keys(in[0][i]).matmul(state).view({1, -1}));
    }
    at::cat(outs).mul(wide(dout)).sum().backward();
    check_close(out, at::cat(outs));
    check_close(back.dq, in[0].grad());
    check_close(back.dk, in[1].grad());
    check_close(back.dv, in[2].grad());
    check_close(back.dlog_decay, in[3].grad());
    check_close(back.dlog_beta, in[4].grad() * in[4]);
  }
}

TEST_CASE("no bit of the delta rule's result follows from another row") {
  seed_inputs();
  for (const Bench& bench : benches()) {
    INFO(label_of(bench));
    const Rule r(DType::F32);
    const at::Tensor before = run_op<ops::DeltaRule>(bench, r.forward(), Rule::kAttrs).out;
    for (const Operand* operand : {&r.q, &r.k, &r.v, &r.log_decay, &r.beta})
      operand->values.narrow(0, 65, 3).mul_(0.37);
    const at::Tensor same =
        run_op<ops::DeltaRule>(bench, r.forward(), Rule::kAttrs).out.eq(before).all(1);
    CHECK(same.logical_not().nonzero().flatten().equal(at::arange(65, 68)));
  }
}

}  // namespace
}  // namespace trimtab::test
