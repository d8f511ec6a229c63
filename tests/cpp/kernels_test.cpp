// Each set against the aten set on the CPU, at sizes that leave tails and span several tiles. What
// sets share, the tiling of matmul and of the head, is checked against plain fp64 formulas too.

#include <ATen/Context.h>
#include <ATen/ops/block_diag.h>
#include <ATen/ops/ones.h>
#include <ATen/ops/randint.h>
#include <ATen/ops/tensor.h>

#include <numeric>

#include "kernel_harness.h"
#include "ops/cpu_tiles.h"
#include "ops/gpu_attention.h"

namespace trimtab::test {
namespace {

using enum DType;

Operand indices(int64_t rows, int64_t below) { return integers(at::randint(below, {rows, 1})); }

TEST_CASE("ops on single tokens") {
  at::manual_seed(0);
  for (const DType dtype : {F32, BF16, F16}) {
    for (const auto& [rows, cols] :
         {std::pair<int64_t, int64_t>{0, 8}, {1, 6}, {7, 38}, {301, 278}, {35, 48}, {3, 2064}}) {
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
      check_sets_agree(OpKind::Dropout, {x(), keys, in_place(x()), x()}, DropoutAttrs{0.1F, 17});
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

TEST_CASE("any one operand may start or stride off a vector's alignment") {
  at::manual_seed(0);
  const Operand x = tokens(5, 32, BF16);
  const Operand gate_up = tokens(5, 64, BF16);
  const Operand flat{fixed(1, 32).values.abs()};
  const Operand rstd = tokens(5, 1);
  const Operand of_head = fixed(1, 16);
  const Operand three = integers(at::randint(3, {5, 1}));
  const Operand ends = integers(at::tensor({2, 5}).unsqueeze(1), Symbol::Rows);
  // In bf16 the rounding of `out` would swamp the gradients of such short rows.
  const Operand q = tokens(5, 32, F16);
  const Operand k = tokens(5, 32, F16);
  const Operand v = tokens(5, 32, F16);
  const Operand dout = tokens(5, 32, F16);
  const AttentionAttrs two_heads{16, 3};
  Operand out = q;
  Operand logsumexp = tokens(5, 2);
  const auto forward =
      run_op(oracle_bench(), OpKind::Attention, {q, k, v, ends, out, logsumexp}, two_heads);
  out.values = forward[4];
  logsumexp.values = forward[5];
  const std::tuple<OpKind, std::vector<Operand>, Attrs> ops[] = {
      {OpKind::GatherRows, {fixed(3, 32), three, x, x}, TableAttrs{}},
      {OpKind::ScatterAddRows, {fixed(3, 32), three, x}, TableAttrs{}},
      {OpKind::ColumnSum, {x, flat}, {}},
      {OpKind::Dropout, {x, integers(at::randint(99, {5, 2})), x, x}, DropoutAttrs{0.5F, 0}},
      {OpKind::Residual, {x, flat, x}, {}},
      {OpKind::ResidualNorm, {x, flat, x, flat, x, rstd}, NormAttrs{0.01F}},
      {OpKind::RmsNormBackward, {tokens(5, 32, BF16), x, flat, rstd, x, x, flat}, {}},
      {OpKind::HeadNorm, {x, of_head, x, tokens(5, 2)}, NormAttrs{0.01F}},
      {OpKind::HeadNormBackward, {tokens(5, 32, BF16), x, of_head, tokens(5, 2), x, of_head}, {}},
      {OpKind::LayerNorm, {x, flat, x, rstd, flat}, NormAttrs{0.01F}},
      {OpKind::LayerNormBackward, {tokens(5, 32, BF16), x, flat, rstd, x, x, flat}, {}},
      {OpKind::Gelu, {x, x}, GeluAttrs{}},
      {OpKind::GeluBackward, {x, x}, GeluAttrs{}},
      {OpKind::Rope, {x, tokens(5, 16)}, RopeAttrs{}},
      {OpKind::SwiGlu, {gate_up, x}, {}},
      {OpKind::SwiGluBackward, {gate_up, x}, {}},
      {OpKind::Attention, {q, k, v, ends, out, logsumexp}, two_heads},
      {OpKind::AttentionBackward, {q, k, v, ends, out, logsumexp, dout, q, k, v}, two_heads},
      {OpKind::Sum, {flat, fixed(1, 1, F64)}, SumAttrs{}},
      {OpKind::AdamW, {flat, flat, flat, flat, fixed(1, 32, BF16)}, AdamSettings{}}};
  for (const auto& [kind, aligned, attrs] : ops) {
    for (std::size_t i = 0; i < aligned.size(); ++i) {
      CAPTURE(i);
      std::vector<Operand> operands = aligned;
      operands[i].offset = 1;
      check_sets_agree(kind, operands, attrs);
      operands[i] = aligned[i];
      if (operands[i].margin == 0) continue;
      operands[i].margin = 1;
      check_sets_agree(kind, operands, attrs);
    }
  }
}

TEST_CASE("more rows than a grid is high, and more frequencies than a launch carries") {
  at::manual_seed(0);
  check_sets_agree(OpKind::SwiGlu, {tokens(65536 + 9, 2), tokens(65536 + 9, 1)});
  const Operand x = tokens(8192 + 9, 2);
  check_sets_agree(OpKind::ColumnSum,
                   {{x.values.round(), F32, Symbol::Tokens}, {x.values.new_zeros({1, 2})}});
  std::vector<float> frequencies(130);
  std::iota(frequencies.begin(), frequencies.end(), 0.5F);
  check_sets_agree(OpKind::RopeTable, {indices(3, 100), tokens(3, 260)},
                   RopeTableAttrs{frequencies});
}

TEST_CASE("ops on flat buffers") {
  at::manual_seed(0);
  for (const int64_t size : {int64_t{1}, int64_t{77}, int64_t{2056}, tile::kAtenElements + 13}) {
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
        check_close(check_sets_agree(OpKind::Matmul, {a, b, {}, {}, out}, attrs)[4], product);
        check_close(check_sets_agree(OpKind::Matmul, {a, b, bias, out, out}, attrs)[4],
                    product + wide(bias) + wide(out));
        check_close(check_sets_agree(OpKind::Matmul, {a, b, {}, in_place(out), out}, attrs)[4],
                    product + wide(out));
      }
    }
  }
}

TEST_CASE("the cpu set's matmul gives the same bits on any number of threads") {
  at::manual_seed(0);
  for (const KernelSet& set : cpu_kernel_sets()) {
    const std::vector<Operand> operands{
        tokens(131, 700), fixed(333, 700, BF16), {}, {}, tokens(131, 333)};
    const auto on = [&](int threads) {
      return run_op({set, {Device::Cpu, Kernels::Cpu, threads}}, OpKind::Matmul, operands,
                    MatmulAttrs{.transpose_b = true})[4];
    };
    for (const int threads : {2, 7, 16}) CHECK(on(threads).equal(on(1)));
  }
}

TEST_CASE("a weight's gradient over no tokens is its addend") {
  const Operand gradient = fixed(4, 6);
  for (const DType dtype : {F32, BF16}) {
    const auto with = [&](const Operand& addend) {
      return check_sets_agree(OpKind::Matmul,
                              {tokens(0, 4, dtype), tokens(0, 6, dtype), {}, addend, gradient},
                              MatmulAttrs{.transpose_a = true})[4];
    };
    CHECK(with(gradient).equal(gradient.values));
    CHECK(with(in_place(gradient)).equal(gradient.values));
    CHECK(with({}).eq(0).all().item<bool>());
    check_sets_agree(
        OpKind::Matmul,
        {tokens(0, 4, dtype), fixed(4, 6, dtype), fixed(1, 6), {}, tokens(0, 6, dtype)},
        MatmulAttrs{});
  }
}

using Heads = std::array<int64_t, 3>;

/// Runs the forward and the backward, and returns the backward's operands.
std::vector<Operand> check_attention(DType dtype, const std::vector<int>& lengths, Heads sizes,
                                     int64_t capacity = 0,
                                     const std::vector<Bench>& sets = benches(),
                                     int64_t window = 0) {
  const auto [heads, kv_heads, dim] = sizes;
  INFO(std::string(name_of(dtype)), " ", lengths[0], " ", heads, " ", dim);
  std::vector<int> ends(lengths.size());
  std::partial_sum(lengths.begin(), lengths.end(), ends.begin());
  const AttentionAttrs attrs{dim, std::ranges::max(lengths), window};
  const Operand q = tokens(ends.back(), heads * dim, dtype);
  const Operand k = tokens(ends.back(), kv_heads * dim, dtype);
  const Operand v = tokens(ends.back(), kv_heads * dim, dtype);
  std::vector<Operand> operands = {q,
                                   k,
                                   v,
                                   integers(at::tensor(ends).unsqueeze(1), Symbol::Rows),
                                   tokens(ends.back(), heads * dim, dtype),
                                   tokens(ends.back(), heads)};
  operands[4].margin = 0;
  for (Operand& operand : operands) operand.capacity = capacity;
  const auto forward = check_sets_agree(OpKind::Attention, operands, attrs, sets);
  operands.insert(operands.end(), {operands[4], operands[0], operands[1], operands[2]});
  operands[4].values = forward[4];
  operands[5].values = forward[5];
  check_sets_agree(OpKind::AttentionBackward, operands, attrs, sets);
  return operands;
}

TEST_CASE("attention over packed rows of ragged lengths") {
  at::manual_seed(0);
  for (const DType dtype : {F32, BF16}) {
    for (const std::vector<int>& lengths :
         {std::vector{2}, {64, 1, 65, 7}, {tile::kGemmK + 70, 130}}) {
      for (const Heads& heads : {Heads{2, 2, 10}, {6, 2, 64}, {3, 1, 20}})
        check_attention(dtype, lengths, heads);
    }
  }
}

TEST_CASE("attention in a sliding window") {
  at::manual_seed(0);
  // Rows shorter than a window, as long, one longer, and over several blocks of queries.
  const std::vector<int> lengths{3, 64, 65, tile::kAtenRows + 70};
  constexpr int64_t kDim = 10;
  const std::vector<Bench> without_flash{emulated(Kernels::Aten, /*flash=*/false)};
  for (const int64_t window : {2, 64, 101, 300}) {
    CAPTURE(window);
    check_attention(F16, lengths, {4, 2, 16}, 0, benches(), window);
    check_attention(F16, lengths, {2, 1, kDim}, 0, without_flash, window);
    const auto operands = check_attention(F32, lengths, {2, 1, kDim}, 0, benches(), window);
    const auto results = run_op(oracle_bench(), OpKind::AttentionBackward, operands,
                                AttentionAttrs{kDim, lengths.back(), window});

    std::vector<at::Tensor> rows;
    rows.reserve(lengths.size());
    for (const int length : lengths) rows.push_back(at::ones({length, length}));
    const at::Tensor masked = at::block_diag(rows).tril().triu(1 - window).eq(0);
    const at::Tensor q = leaf(operands[0]);
    const at::Tensor k = leaf(operands[1]);
    const at::Tensor v = leaf(operands[2]);
    const at::Tensor scores =
        (q.view({-1, 2, kDim}).transpose(0, 1).matmul(k.t()) / std::sqrt(kDim))
            .masked_fill(masked, -INFINITY);
    const at::Tensor out = scores.softmax(2).matmul(v).transpose(0, 1).flatten(1);
    out.mul(wide(operands[6])).sum().backward();
    check_close(operands[4].values, out);
    check_close(operands[5].values, scores.logsumexp(2).t());
    check_close(results[7], q.grad());
    check_close(results[8], k.grad());
    check_close(results[9], v.grad());
  }
}

TEST_CASE("a window over several tiles of keys, whose mask the oracle must not copy") {
  at::manual_seed(0);
  check_attention(F32, {tile::kGemmK + 600}, {1, 1, 8}, 0, {benches().front()}, tile::kGemmK + 9);
}

TEST_CASE("in a window of one key, a token attends to itself") {
  const Operand v = tokens(70, 8, F16);
  const Operand ends = integers(at::tensor({70}).unsqueeze(1), Symbol::Rows);
  CHECK(check_sets_agree(OpKind::Attention, {tokens(70, 8, F16), v, v, ends, v, tokens(70, 1)},
                         AttentionAttrs{8, 70, 1})[4]
            .equal(v.values));
}

/// The backward of Qwen2.5-32B's attention, as the decoder emits it.
Op large_attention(int64_t capacity, DType dtype) {
  const auto view = [&](int64_t cols, int64_t stride, DType type) {
    return View{0, type, 0, {capacity, Symbol::Tokens}, cols, stride};
  };
  const View q = view(5120, 7168, dtype);
  const View k = view(1024, 7168, dtype);
  const View out = view(5120, 5120, dtype);
  return {OpKind::AttentionBackward,
          {q, k, k, view(1, 1, I32), out, view(40, 40, F32), out, q, k, k},
          AttentionAttrs{128, capacity}};
}

TEST_CASE("a GPU's attention in pieces of heads and of rows, and without flash") {
  at::manual_seed(0);
  std::vector<Bench> gpu = benches();
  std::erase_if(gpu, [](const Bench& bench) { return bench.target.device == Device::Cpu; });
  std::vector<int> many(19);
  std::iota(many.begin(), many.end(), 1);
  for (const DType dtype : {F32, BF16, F16}) {
    check_attention(dtype, many, {4, 2, 16}, 0, gpu);
    check_attention(dtype, {5, 9}, {2, 1, 200}, 0, gpu);
  }
  // So large a capacity leaves room for two of the three groups of heads.
  check_attention(BF16, {5, 9}, {6, 3, 64}, 80000, gpu);
  check_attention(F32, {5, 9}, {6, 3, 64}, 30000, gpu);

  for (Bench& bench : gpu) bench.set = aten_gpu_kernels(/*flash=*/false);
  for (const Heads& heads : {Heads{4, 2, 16}, {2, 2, 10}})
    check_attention(F16, many, heads, 0, gpu);
}

TEST_CASE("what a GPU's attention declares is close to what it takes") {
  at::manual_seed(0);
  const std::vector<Operand> operands =
      check_attention(BF16, std::vector(16, 128), {24, 4, 128}, 0, {});
  const Trial trial = run_trial(emulated(Kernels::Aten), OpKind::AttentionBackward, operands,
                                AttentionAttrs{128, 128});
  CHECK(trial.allocated <= trial.declared);
  CHECK(trial.allocated > trial.declared / 10 * 9);

  const Op op = large_attention(16000, BF16);
  CHECK(AttentionPieces(op, /*flash=*/true).kv_heads == 2);
  CHECK(workspace_of(op, {Device::Cuda, Kernels::Cuda}).library_bytes / 1024 / 1024 == 320);
}

TEST_CASE("the head's loss and gradients, over several chunks") {
  at::manual_seed(0);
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

TEST_CASE("a narrow head in slices, and one that only evaluates") {
  at::manual_seed(0);
  for (const DType dtype : {BF16, F16}) {
    for (const int64_t words : {37, 64}) {
      const Operand x = tokens(9, 8, dtype);
      const Operand weight = fixed(words, 8, dtype);
      const Operand labels = indices(9, 2 * words);
      const HeadAttrs slice{0, 5};
      Operand logsumexp = tokens(9, 1);
      logsumexp.values = check_sets_agree(OpKind::HeadStatistics,
                                          {x, weight, {}, {}, labels, tokens(9, 2)}, slice)[5]
                             .narrow(1, 0, 1);
      check_sets_agree(
          OpKind::HeadBackward,
          {x, weight, {}, {}, labels, logsumexp, tokens(9, 8), fixed(words, 8), {}, {}}, slice);
      check_sets_agree(OpKind::HeadLoss,
                       {x, weight, {}, {}, indices(9, words), tokens(9, 1), {}, {}, {}, {}},
                       HeadAttrs{});
    }
  }
}

TEST_CASE("one NaN among the logits reaches the loss") {
  std::vector<Bench> sets = benches();
  sets.push_back(oracle_bench());
  for (const Bench& set : sets) {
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
