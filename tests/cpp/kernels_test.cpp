// The cpu set against the aten set, at sizes that leave tails and span several tiles. What the two
// sets share, the tiling of matmul and of the head, is checked against plain fp64 formulas too.

#include <ATen/Context.h>
#include <ATen/ops/randint.h>
#include <ATen/ops/tensor.h>

#include <numeric>

#include "kernel_harness.h"

namespace trimtab::test {
namespace {

using enum DType;

at::Tensor wide(const Operand& operand) { return operand.values.to(at::kDouble); }

Operand indices(int64_t rows, int64_t below) { return integers(at::randint(below, {rows, 1})); }

TEST_CASE("ops on single tokens") {
  at::manual_seed(0);
  for (const DType dtype : {F32, BF16, F16}) {
    for (const auto& [rows, cols] :
         {std::pair<int64_t, int64_t>{0, 8}, {1, 6}, {7, 38}, {301, 278}}) {
      INFO(std::string(name_of(dtype)), " ", rows, " by ", cols);
      const auto x = [&] { return tokens(rows, cols, dtype); };
      const Operand keys = integers(at::randint(INT32_MIN, INT32_MAX, {rows, 2}, at::kLong));
      check_sets_agree(OpKind::Zero, {x()});
      for (const DType other : {F32, BF16, F16}) {
        check_sets_agree(OpKind::Convert, {x(), tokens(rows, cols, other)});
        check_sets_agree(OpKind::GatherRows, {fixed(11, cols, other), indices(rows, 11), x(), {}},
                         TableAttrs{});
        check_sets_agree(OpKind::GatherRows, {fixed(5, cols, other), indices(rows, 11), x(), x()},
                         TableAttrs{2});
      }
      check_sets_agree(OpKind::ScatterAddRows, {fixed(11, cols), indices(rows, 11), x()},
                       TableAttrs{0, 3});
      check_sets_agree(OpKind::ScatterAddRows, {fixed(5, cols), indices(rows, 11), x()},
                       TableAttrs{2, 3});
      check_sets_agree(OpKind::ColumnSum, {x(), fixed(1, cols)});
      check_sets_agree(OpKind::Dropout, {x(), keys, {}, x()}, DropoutAttrs{0.3F, 0xFFFFFFF0});
      check_sets_agree(OpKind::Dropout, {x(), keys, x(), x()}, DropoutAttrs{0.1F, 17});
      check_sets_agree(OpKind::RmsNorm, {x(), fixed(1, cols), x(), tokens(rows, 1)},
                       NormAttrs{0.01F});
      for (const auto& [bias, addend] :
           {std::pair{fixed(1, cols), x()}, {Operand{}, x()}, {fixed(1, cols), Operand{}}}) {
        check_sets_agree(OpKind::Residual, {x(), bias, addend});
        check_sets_agree(OpKind::ResidualNorm,
                         {x(), bias, addend, fixed(1, cols), x(), tokens(rows, 1)},
                         NormAttrs{0.01F});
      }
      check_sets_agree(OpKind::RmsNormBackward,
                       {x(), x(), fixed(1, cols), tokens(rows, 1), {}, x(), {}});
      check_sets_agree(OpKind::RmsNormBackward,
                       {x(), x(), fixed(1, cols), tokens(rows, 1), x(), x(), fixed(1, cols)});
      check_sets_agree(OpKind::RopeTable, {indices(rows, 100000), tokens(rows, 6)},
                       RopeTableAttrs{{1, 0.03F, 1e-4F}});
      for (const bool inverse : {false, true}) {
        check_sets_agree(OpKind::Rope, {tokens(rows, 3 * cols, dtype), tokens(rows, cols)},
                         RopeAttrs{inverse});
      }
      Operand gate_up = tokens(rows, 2 * cols, dtype);
      for (const int scale : {1, 60}) {
        gate_up.values *= scale;
        check_sets_agree(OpKind::SwiGlu, {gate_up, x()});
        check_sets_agree(OpKind::SwiGluBackward, {gate_up, x()});
      }
    }
  }
}

TEST_CASE("ops on flat buffers") {
  at::manual_seed(0);
  for (const int64_t size : {int64_t{1}, int64_t{77}, tile::kAtenElements + 13}) {
    CAPTURE(size);
    const Operand positive{fixed(1, size).values.abs()};
    for (const bool squares : {false, true}) {
      const Operand total = fixed(1, 1, F64);
      const at::Tensor sum = check_sets_agree(OpKind::Sum, {positive, total}, SumAttrs{squares})[1];
      check_close(sum, wide(total) + wide(positive).pow(squares ? 2 : 1).sum());
    }
    check_sets_agree(OpKind::Add, {fixed(1, size), fixed(1, size)});
    for (const Operand& copy : {Operand{}, fixed(1, size, BF16)}) {
      check_sets_agree(OpKind::AdamW,
                       {fixed(1, size), fixed(1, size), fixed(1, size), positive, copy},
                       AdamSettings{0.8, 0.95, 1e-3, 0.2, /*decoupled=*/copy.values.defined()});
    }
  }
}

TEST_CASE("matmul, over several tiles in each direction") {
  at::manual_seed(0);
  using Sizes = std::array<int64_t, 3>;
  using Types = std::array<DType, 3>;
  for (const auto& [m, n, k] : {Sizes{1, 1, 1},
                                {tile::kGemmM + 5, 9, 13},
                                {6, tile::kGemmN + 3, 21},
                                {5, tile::kGemmN + 1, tile::kGemmK + 7}}) {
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
        check_close(check_sets_agree(OpKind::Matmul, {a, b, {}, {}, out}, attrs)[4], product);
        check_close(check_sets_agree(OpKind::Matmul, {a, b, bias, out, out}, attrs)[4],
                    product + wide(bias) + wide(out));
      }
    }
  }
}

TEST_CASE("a weight's gradient over no tokens is its addend") {
  const Operand gradient = fixed(4, 6);
  const auto results =
      check_sets_agree(OpKind::Matmul, {tokens(0, 4), tokens(0, 6), {}, gradient, gradient},
                       MatmulAttrs{.transpose_a = true});
  CHECK(results[4].equal(gradient.values));
}

TEST_CASE("attention over packed rows of ragged lengths") {
  at::manual_seed(0);
  using Heads = std::array<int64_t, 3>;
  for (const DType dtype : {F32, BF16}) {
    for (const std::vector<int>& lengths :
         {std::vector{2}, {64, 1, 65, 7}, {tile::kGemmK + 70, 130}}) {
      for (const auto& [heads, kv_heads, dim] : {Heads{2, 2, 10}, {6, 2, 64}, {3, 1, 20}}) {
        INFO(std::string(name_of(dtype)), " ", lengths[0], " ", heads);
        std::vector<int> ends(lengths.size());
        std::partial_sum(lengths.begin(), lengths.end(), ends.begin());
        const AttentionAttrs attrs{dim, std::ranges::max(lengths)};
        const Operand q = tokens(ends.back(), heads * dim, dtype);
        const Operand k = tokens(ends.back(), kv_heads * dim, dtype);
        const Operand v = tokens(ends.back(), kv_heads * dim, dtype);
        std::vector<Operand> operands = {q,
                                         k,
                                         v,
                                         integers(at::tensor(ends).unsqueeze(1), Symbol::Rows),
                                         tokens(ends.back(), heads * dim, dtype),
                                         tokens(ends.back(), heads)};
        const auto forward = check_sets_agree(OpKind::Attention, operands, attrs);
        operands.insert(operands.end(), {operands[4], q, k, v});
        operands[4].values = forward[4];
        operands[5].values = forward[5];
        check_sets_agree(OpKind::AttentionBackward, operands, attrs);
      }
    }
  }
}

TEST_CASE("the head's loss and gradients, over several chunks") {
  at::manual_seed(0);
  constexpr int64_t kVocabulary = tile::kGemmK + 51;
  for (const DType dtype : {F32, BF16}) {
    for (const int64_t rows : {int64_t{1}, tile::logit_rows(kVocabulary) + 9}) {
      INFO(std::string(name_of(dtype)), " ", rows);
      const Operand x = tokens(rows, 5, dtype);
      const Operand weight = fixed(kVocabulary, 5, BF16);
      const Operand u = tokens(rows, 3, dtype);
      const Operand b = fixed(kVocabulary, 3, dtype);
      const Operand labels = indices(rows, kVocabulary);
      const Operand dweight = fixed(kVocabulary, 5);
      const Operand db = fixed(kVocabulary, 3);
      const auto results = check_sets_agree(
          OpKind::HeadLoss, {x, weight, u, b, labels, tokens(rows, 1), x, dweight, u, db},
          HeadAttrs{0.25F});

      const at::Tensor index = labels.values.to(at::kLong);
      const at::Tensor log_p =
          (wide(x).mm(wide(weight).t()) + 0.25 * wide(u).mm(wide(b).t())).log_softmax(1);
      const at::Tensor dlogits =
          0.5 * (log_p.exp() - log_p.new_zeros(log_p.sizes()).scatter_(1, index, 1));
      check_close(results[5], -log_p.gather(1, index));
      check_close(results[6], dlogits.mm(wide(weight)));
      check_close(results[7], wide(dweight) + dlogits.t().mm(wide(x)));
      check_close(results[8], 0.25 * dlogits.mm(wide(b)));
      check_close(results[9], wide(db) + 0.25 * dlogits.t().mm(wide(u)));
    }
  }
}

TEST_CASE("a head in slices gives what the whole head gives") {
  at::manual_seed(0);
  constexpr int64_t kWords = 130;
  const int64_t rows = tile::logit_rows(kWords) + 9;
  const Operand x = tokens(rows, 5);
  const Operand u = tokens(rows, 3);
  const Operand weight = fixed(kWords, 5, BF16);
  const Operand b = fixed(kWords, 3);
  const Operand labels = indices(rows, kWords);
  const Operand dweight = fixed(kWords, 5);
  const Operand db = fixed(kWords, 3);
  const auto whole = check_sets_agree(OpKind::HeadLoss,
                                      {x, weight, u, b, labels, tokens(rows, 1), x, dweight, u, db},
                                      HeadAttrs{0.25F});

  constexpr int64_t kEdges[] = {0, 1, 47, kWords};
  const auto slice = [&](const Operand& matrix, int64_t i) {
    return Operand{matrix.values.slice(0, kEdges[i], kEdges[i + 1]), matrix.dtype};
  };
  const Operand statistics = tokens(rows, 6);
  for (int64_t i = 0; i < 3; ++i) {
    statistics.values.narrow(1, 2 * i, 2)
        .copy_(check_sets_agree(OpKind::HeadStatistics,
                                {x, slice(weight, i), u, slice(b, i), labels, tokens(rows, 2)},
                                HeadAttrs{0.25F, kEdges[i]})[5]);
  }
  Operand logsumexp = tokens(rows, 1);
  const auto combined = check_sets_agree(OpKind::HeadCombine, {statistics, logsumexp, logsumexp});
  check_close(combined[2], whole[5]);

  logsumexp.values = combined[1];
  Operand dx = tokens(rows, 5);
  Operand du = tokens(rows, 3);
  dx.values.zero_();
  du.values.zero_();
  for (int64_t i = 0; i < 3; ++i) {
    const auto results = check_sets_agree(OpKind::HeadBackward,
                                          {x, slice(weight, i), u, slice(b, i), labels, logsumexp,
                                           dx, slice(dweight, i), du, slice(db, i)},
                                          HeadAttrs{0.25F, kEdges[i]});
    dx.values = results[6];
    du.values = results[8];
    check_close(results[7], slice({whole[7]}, i).values);
    check_close(results[9], slice({whole[9]}, i).values);
  }
  check_close(dx.values, whole[6]);
  check_close(du.values, whole[8]);
}

TEST_CASE("one NaN among the logits reaches the loss") {
  std::vector<KernelSet> sets = cpu_kernel_sets();
  sets.push_back(aten_kernels());
  for (const KernelSet& set : sets) {
    const Operand weight = fixed(100, 4);
    weight.values[50].fill_(NAN);
    const auto results = run_op(
        set, OpKind::HeadLoss,
        {tokens(2, 4), weight, {}, {}, indices(2, 10), tokens(2, 1), {}, {}, {}, {}}, HeadAttrs{});
    CHECK(results[5].isnan().all().item<bool>());
  }
}

}  // namespace
}  // namespace trimtab::test
