// The ops on single tokens and on flat buffers, at sizes that leave tails and span several blocks.

#include <ATen/ops/tensor.h>

#include <numeric>

#include "kernel_harness.h"

namespace trimtab::test {
namespace {

using enum DType;

TEST_CASE("ops on single tokens") {
  seed_inputs();
  for (const DType dtype : {F32, BF16, F16}) {
    for (const auto& [rows, cols] :
         {std::pair<int64_t, int64_t>{0, 8}, {1, 6}, {7, 38}, {301, 278}, {35, 48}, {3, 2064}}) {
      INFO(std::string(name_of(dtype)), " ", rows, " by ", cols);
      const auto x = [&] { return tokens(rows, cols, dtype); };
      const Operand keys = random_keys(rows);
      check_sets(OpKind::Zero, {x()});
      for (const DType other : {F32, BF16, F16}) {
        check_sets(OpKind::Convert, {x(), tokens(rows, cols, other)});
        check_sets(OpKind::GatherRows, {fixed(11, cols, other), indices(rows, 11), x(), {}},
                   TableAttrs{});
        check_sets(OpKind::GatherRows, {fixed(5, cols, other), indices(rows, 11), x(), x()},
                   TableAttrs{2});
      }
      check_sets(OpKind::ScatterAddRows, {fixed(11, cols), indices(rows, 11), x()},
                 TableAttrs{0, 3});
      check_sets(OpKind::ScatterAddRows, {fixed(5, cols), indices(rows, 11), x()},
                 TableAttrs{2, 3});
      check_sets(OpKind::ColumnSum, {x(), fixed(1, cols)});
      check_sets(OpKind::Dropout, {x(), keys, {}, x()}, DropoutAttrs{0.3F, 0xFFFFFFF0});
      check_sets(OpKind::Dropout, {x(), keys, x(), x()}, DropoutAttrs{0.1F, 17});
      check_sets(OpKind::Dropout, {x(), keys, in_place(x()), x()}, DropoutAttrs{0.1F, 17});
      check_sets(OpKind::SplitKeys, {keys, random_keys(rows, cols / 2)},
                 DropoutAttrs{0, 0xFFFFFFF0});
      check_sets(OpKind::RmsNorm, {x(), fixed(1, cols), x(), tokens(rows, 1)}, NormAttrs{0.01F});
      for (const auto& [bias, addend] :
           {std::pair{fixed(1, cols), x()}, {Operand{}, x()}, {fixed(1, cols), Operand{}}}) {
        check_sets(OpKind::Residual, {x(), bias, addend});
        check_sets(OpKind::ResidualNorm, {x(), bias, addend, fixed(1, cols), x(), tokens(rows, 1)},
                   NormAttrs{0.01F});
      }
      check_sets(OpKind::RmsNormBackward, {x(), x(), fixed(1, cols), tokens(rows, 1), {}, x(), {}});
      check_sets(OpKind::RmsNormBackward,
                 {x(), x(), fixed(1, cols), tokens(rows, 1), x(), x(), fixed(1, cols)});
      check_sets(OpKind::RopeTable, {indices(rows, 100000), tokens(rows, 6)},
                 RopeTableAttrs{{1, 0.03F, 1e-4F}});
      for (const bool inverse : {false, true}) {
        check_sets(OpKind::Rope, {tokens(rows, 3 * cols, dtype), tokens(rows, cols)},
                   RopeAttrs{inverse});
      }
      Operand gate_up = tokens(rows, 2 * cols, dtype);
      for (const int scale : {1, 60}) {
        gate_up.values *= scale;
        check_sets(OpKind::SwiGlu, {gate_up, x()});
        check_sets(OpKind::SwiGluBackward, {gate_up, x()});
      }
    }
  }
}

TEST_CASE("any one operand may start or stride off a vector's alignment") {
  seed_inputs();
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
      check_sets(OpKind::Attention, {q, k, v, ends, out, logsumexp, {}}, two_heads);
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
      {OpKind::Attention, {q, k, v, ends, out, logsumexp, {}}, two_heads},
      {OpKind::AttentionBackward, {q, k, v, ends, out, logsumexp, dout, q, k, v, {}}, two_heads},
      {OpKind::Sum, {flat, fixed(1, 1, F64)}, SumAttrs{}},
      {OpKind::AdamW, {flat, flat, flat, flat, fixed(1, 32, BF16)}, AdamSettings{}}};
  for (const auto& [kind, aligned, attrs] : ops) {
    for (std::size_t i = 0; i < aligned.size(); ++i) {
      CAPTURE(i);
      std::vector<Operand> operands = aligned;
      operands[i].offset = 1;
      check_sets(kind, operands, attrs);
      operands[i] = aligned[i];
      if (operands[i].margin == 0) continue;
      operands[i].margin = 1;
      check_sets(kind, operands, attrs);
    }
  }
}

TEST_CASE("more rows than a grid is high, and more frequencies than a launch carries") {
  seed_inputs();
  check_sets(OpKind::SwiGlu, {tokens(65536 + 9, 2), tokens(65536 + 9, 1)});
  const Operand x = tokens(8192 + 9, 2);
  check_sets(OpKind::ColumnSum,
             {{x.values.round(), F32, Symbol::Tokens}, {x.values.new_zeros({1, 2})}});
  std::vector<float> frequencies(130);
  std::iota(frequencies.begin(), frequencies.end(), 0.5F);
  check_sets(OpKind::RopeTable, {indices(3, 100), tokens(3, 260)}, RopeTableAttrs{frequencies});
}

TEST_CASE("ops on flat buffers") {
  seed_inputs();
  for (const int64_t size : {int64_t{1}, int64_t{77}, int64_t{2056}, tile::kAtenElements + 13}) {
    CAPTURE(size);
    const Operand positive{fixed(1, size).values.abs()};
    for (const bool squares : {false, true}) {
      const Operand total = fixed(1, 1, F64);
      const at::Tensor sum = check_sets(OpKind::Sum, {positive, total}, SumAttrs{squares})[1];
      check_close(sum, wide(total) + wide(positive).pow(squares ? 2 : 1).sum());
    }
    check_sets(OpKind::Add, {fixed(1, size), fixed(1, size)});
    for (const Operand& copy : {Operand{}, fixed(1, size, BF16)}) {
      check_sets(OpKind::AdamW, {fixed(1, size), fixed(1, size), fixed(1, size), positive, copy},
                 AdamSettings{0.8, 0.95, 1e-3, 0.2, /*decoupled=*/copy.values.defined()});
    }
  }
}

}  // namespace
}  // namespace trimtab::test
