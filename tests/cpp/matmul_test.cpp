// Matmul and the head, at sizes that span several tiles and chunks.

#include "ops/kinds/matmul.h"

#include "kernel_harness.h"
#include "ops/cpu_tiles.h"
#include "ops/kinds/head.h"

namespace trimtab::test {
namespace {

using enum DType;

TEST_CASE("matmul, over several tiles in each direction") {
  seed_inputs();
  using Sizes = std::array<int64_t, 3>;
  using Types = std::array<DType, 3>;
  for (const auto& [m, n, k] : {Sizes{1, 1, 1},
                                {tile::kGemmM + 5, 9, 13},
                                {6, tile::kGemmN + 3, 21},
                                {5, tile::kGemmN + 1, tile::kGemmK + 7},
                                {2 * cpu_tile::kRows + 7, 150, cpu_tile::kDepth},
                                {cpu_tile::kRows + 6, 64, cpu_tile::kDepth + 1}}) {
    for (const auto& [a_type, b_type, out_type] :
         {Types{F32, F32, F32}, {F32, F16, F32}, {BF16, BF16, BF16}, {BF16, BF16, F32}}) {
      for (const MatmulAttrs attrs : {MatmulAttrs{}, {true, false, 0.5F}, {false, true, 2}}) {
        INFO(m, " ", n, " ", k, " ", attrs.alpha, " ", std::string(name_of(b_type)));
        const Operand a = attrs.transpose_a ? fixed(k, m, a_type) : fixed(m, k, a_type);
        const Operand b = attrs.transpose_b ? fixed(n, k, b_type) : fixed(k, n, b_type);
        const Operand bias = fixed(1, n);
        const Operand out = fixed(m, n, out_type);
        const at::Tensor product = (attrs.transpose_a ? wide(a).t() : wide(a))
                                       .mm(attrs.transpose_b ? wide(b).t() : wide(b)) *
                                   attrs.alpha;
        check_close(check_sets<ops::Matmul>({.a = a, .b = b, .out = out}, attrs).out, product);
        check_close(check_sets<ops::Matmul>(
                        {.a = a, .b = b, .bias = bias, .addend = out, .out = out}, attrs)
                        .out,
                    product + wide(bias) + wide(out));
        check_close(
            check_sets<ops::Matmul>({.a = a, .b = b, .addend = in_place(out), .out = out}, attrs)
                .out,
            product + wide(out));
      }
    }
  }
}

TEST_CASE("the cpu set's matmul gives the same bits on any number of threads") {
  seed_inputs();
  for (const KernelSet& set : cpu_kernel_sets()) {
    const DType dtype = set.bf16 == Bf16Method::Widen ? F32 : BF16;
    const OperandsOf<ops::Matmul, Operand> operands{
        .a = tokens(131, 1300, dtype), .b = fixed(333, 1300, BF16), .out = tokens(131, 333)};
    const auto on = [&](int threads) {
      return run_op<ops::Matmul>({set, {Device::Cpu, Kernels::Cpu, threads}}, operands,
                                 {.transpose_b = true})
          .out;
    };
    for (const int threads : {2, 7, 16}) CHECK(on(threads).equal(on(1)));
  }
}

TEST_CASE("bf16 in pairs, in every layout and by every method") {
  seed_inputs();
  std::vector<Bench> sets;
  for (const KernelSet& set : cpu_kernel_sets()) {
    if (set.bf16 != Bf16Method::Widen) sets.push_back({set, {Device::Cpu, Kernels::Cpu, kThreads}});
  }
  REQUIRE(std::ranges::count(sets, Bf16Method::Emulate, [](auto& one) { return one.set.bf16; }) ==
          1);
  // The second depth takes each of oneDNN's kernels, and leaves a rest.
  for (const auto& [m, n, k] :
       {std::array<int64_t, 3>{33, 47, 31}, {35, 81, 1021}, {103, 32, 1187}}) {
    for (const MatmulAttrs attrs :
         {MatmulAttrs{}, {true, false, 0.5F}, {false, true, 2}, {true, true}}) {
      INFO(k, " ", attrs.transpose_a, attrs.transpose_b);
      const Operand a = attrs.transpose_a ? fixed(k, m, BF16) : fixed(m, k, BF16);
      const Operand b = attrs.transpose_b ? fixed(n, k, BF16) : fixed(k, n, BF16);
      const Operand out = fixed(m, n);
      check_sets<ops::Matmul>({.a = a, .b = b, .addend = in_place(out), .out = out}, attrs, sets);
      check_sets<ops::Matmul>({.a = a, .b = b, .out = fixed(m, n, BF16)}, attrs, sets);
    }
  }
}

TEST_CASE("with oneDNN switched off, its set multiplies all the same") {
  for (const KernelSet& set : cpu_kernel_sets()) {
    const Operand a = fixed(9, 64, BF16);
    at::globalContext().setUserEnabledMkldnn(false);
    const Trial trial = run_trial(
        {set, {Device::Cpu, Kernels::Cpu, kThreads}},
        example_of<ops::Matmul>({.a = a, .b = a, .out = fixed(9, 9)}, {.transpose_b = true}));
    check_close(trial.results.back(), wide(a).mm(wide(a).t()));
  }
}

TEST_CASE("a weight's gradient over no tokens is its addend") {
  const Operand gradient = fixed(4, 6);
  for (const DType dtype : {F32, BF16}) {
    const auto with = [&](const Operand& addend) {
      return check_sets<ops::Matmul>({.a = tokens(0, 4, dtype),
                                      .b = tokens(0, 6, dtype),
                                      .addend = addend,
                                      .out = gradient},
                                     {.transpose_a = true})
          .out;
    };
    CHECK(with(gradient).equal(gradient.values));
    CHECK(with(in_place(gradient)).equal(gradient.values));
    CHECK(with({}).eq(0).all().item<bool>());
    check_sets<ops::Matmul>({.a = tokens(0, 4, dtype),
                             .b = fixed(4, 6, dtype),
                             .bias = fixed(1, 6),
                             .out = tokens(0, 6, dtype)});
  }
}

TEST_CASE("the head's loss and gradients, over several chunks") {
  seed_inputs();
  using Sizes = std::pair<int64_t, int64_t>;
  constexpr int64_t kRagged = tile::kGemmK + 51;
  for (const DType dtype : {F32, BF16}) {
    for (const auto& [rows, words] : {Sizes{1, kRagged},
                                      {tile::logit_rows(kRagged) + 9, kRagged},
                                      {3, 4104},
                                      {tile::logit_rows(40, Device::Cuda) + 9, 40}}) {
      INFO(std::string(name_of(dtype)), " ", rows);
      const Operand x = tokens(rows, 5, dtype);
      const Operand weight = fixed(words, 5, BF16);
      const Operand u = tokens(rows, 3, dtype);
      const Operand b = fixed(words, 3, dtype);
      const Operand labels = indices(rows, words);
      const Operand dweight = fixed(words, 5);
      const Operand db = fixed(words, 3);
      const auto results = check_sets<ops::HeadLoss>({.x = x,
                                                      .weight = weight,
                                                      .u = u,
                                                      .b = b,
                                                      .labels = labels,
                                                      .losses = tokens(rows, 1),
                                                      .dx = x,
                                                      .dweight = dweight,
                                                      .du = u,
                                                      .db = db},
                                                     {0.25F});

      const at::Tensor index = labels.values.to(at::kLong);
      const at::Tensor log_p =
          (wide(x).mm(wide(weight).t()) + 0.25 * wide(u).mm(wide(b).t())).log_softmax(1);
      const at::Tensor dlogits =
          0.5 * (log_p.exp() - log_p.new_zeros(log_p.sizes()).scatter_(1, index, 1));
      check_close(results.losses, -log_p.gather(1, index));
      check_close(results.dx, dlogits.mm(wide(weight)));
      check_close(results.dweight, wide(dweight) + dlogits.t().mm(wide(x)));
      check_close(results.du, 0.25 * dlogits.mm(wide(b)));
      check_close(results.db, wide(db) + 0.25 * dlogits.t().mm(wide(u)));
    }
  }
}

TEST_CASE("a head in slices gives what the whole head gives") {
  seed_inputs();
  constexpr int64_t kWords = 130;
  const int64_t rows = tile::logit_rows(kWords) + 9;
  const Operand x = tokens(rows, 5);
  const Operand u = tokens(rows, 3);
  const Operand weight = fixed(kWords, 5, BF16);
  const Operand b = fixed(kWords, 3);
  const Operand labels = indices(rows, kWords);
  const Operand dweight = fixed(kWords, 5);
  const Operand db = fixed(kWords, 3);
  const auto whole = check_sets<ops::HeadLoss>({.x = x,
                                                .weight = weight,
                                                .u = u,
                                                .b = b,
                                                .labels = labels,
                                                .losses = tokens(rows, 1),
                                                .dx = x,
                                                .dweight = dweight,
                                                .du = u,
                                                .db = db},
                                               {0.25F});

  constexpr int64_t kEdges[] = {0, 1, 47, kWords};
  const auto slice = [&](const Operand& matrix, int64_t i) {
    return Operand{matrix.values.slice(0, kEdges[i], kEdges[i + 1]), matrix.dtype};
  };
  const Operand statistics = tokens(rows, 9);
  for (int64_t i = 0; i < 3; ++i) {
    statistics.values.narrow(1, 3 * i, 3)
        .copy_(check_sets<ops::HeadStatistics>({.x = x,
                                                .weight = slice(weight, i),
                                                .u = u,
                                                .b = slice(b, i),
                                                .labels = labels,
                                                .statistics = tokens(rows, 3)},
                                               {0.25F, kEdges[i]})
                   .statistics);
  }
  Operand logsumexp = tokens(rows, 1);
  const auto combined = check_sets<ops::HeadCombine>(
      {.statistics = statistics, .logsumexp = logsumexp, .losses = logsumexp});
  check_close(combined.losses, whole.losses);

  logsumexp.values = combined.logsumexp;
  Operand dx = tokens(rows, 5);
  Operand du = tokens(rows, 3);
  dx.values.zero_();
  du.values.zero_();
  for (int64_t i = 0; i < 3; ++i) {
    const auto results = check_sets<ops::HeadBackward>({.x = x,
                                                        .weight = slice(weight, i),
                                                        .u = u,
                                                        .b = slice(b, i),
                                                        .labels = labels,
                                                        .logsumexp = logsumexp,
                                                        .dx = dx,
                                                        .dweight = slice(dweight, i),
                                                        .du = du,
                                                        .db = slice(db, i)},
                                                       {0.25F, kEdges[i]});
    dx.values = results.dx;
    du.values = results.du;
    check_close(results.dweight, slice({whole.dweight}, i).values);
    check_close(results.db, slice({whole.db}, i).values);
  }
  check_close(dx.values, whole.dx);
  check_close(du.values, whole.du);
}

TEST_CASE("a narrow head in slices, and one that only evaluates") {
  seed_inputs();
  for (const DType dtype : {BF16, F16}) {
    for (const int64_t words : {37, 64}) {
      const Operand x = tokens(9, 8, dtype);
      const Operand weight = fixed(words, 8, dtype);
      const Operand labels = indices(9, 2 * words);
      const HeadAttrs slice{0, 5};
      Operand logsumexp = tokens(9, 1);
      logsumexp.values =
          check_sets<ops::HeadStatistics>(
              {.x = x, .weight = weight, .labels = labels, .statistics = tokens(9, 3)}, slice)
              .statistics.narrow(1, 0, 1);
      check_sets<ops::HeadBackward>({.x = x,
                                     .weight = weight,
                                     .labels = labels,
                                     .logsumexp = logsumexp,
                                     .dx = tokens(9, 8),
                                     .dweight = fixed(words, 8)},
                                    slice);
      check_sets<ops::HeadLoss>(
          {.x = x, .weight = weight, .labels = indices(9, words), .losses = tokens(9, 1)});
    }
  }
}

TEST_CASE("a frozen bf16 head with an odd vocabulary, and few channels") {
  seed_inputs();
  const Operand x = tokens(128, 16, BF16);
  check_sets<ops::HeadLoss>({.x = x,
                             .weight = fixed(1001, 16, BF16),
                             .labels = indices(128, 1001),
                             .losses = tokens(128, 1),
                             .dx = x});
}

TEST_CASE("one NaN among the logits reaches the loss") {
  for (const Bench& set : benches()) {
    const Operand weight = fixed(100, 4);
    weight.values[50].fill_(NAN);
    const auto results = run_op<ops::HeadLoss>(
        set,
        {.x = tokens(2, 4), .weight = weight, .labels = indices(2, 10), .losses = tokens(2, 1)});
    CHECK(results.losses.isnan().all().item<bool>());
  }
}

}  // namespace
}  // namespace trimtab::test
