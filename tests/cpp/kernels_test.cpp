// The ops on single tokens and on flat buffers, at sizes that leave tails and span several blocks.

#include <ATen/ops/tensor.h>

#include <numeric>

#include "kernel_harness.h"
#include "ops/kinds/activation.h"
#include "ops/kinds/adamw.h"
#include "ops/kinds/add.h"
#include "ops/kinds/column_sum.h"
#include "ops/kinds/convert.h"
#include "ops/kinds/dropout.h"
#include "ops/kinds/norm.h"
#include "ops/kinds/residual.h"
#include "ops/kinds/rope.h"
#include "ops/kinds/rows.h"
#include "ops/kinds/scale.h"
#include "ops/kinds/sum.h"
#include "ops/kinds/zero.h"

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
      check_sets<ops::Zero>({.out = x()});
      for (const DType other : {F32, BF16, F16}) {
        check_sets<ops::Convert>({.in = x(), .out = tokens(rows, cols, other)});
        check_sets<ops::GatherRows>(
            {.table = fixed(11, cols, other), .index = indices(rows, 11), .out = x()});
        check_sets<ops::GatherRows>(
            {.table = fixed(5, cols, other), .index = indices(rows, 11), .out = x(), .addend = x()},
            {2});
      }
      check_sets<ops::ScatterAddRows>(
          {.table = fixed(11, cols), .index = indices(rows, 11), .in = x()}, {0, 3});
      check_sets<ops::ScatterAddRows>(
          {.table = fixed(5, cols), .index = indices(rows, 11), .in = x()}, {2, 3});
      check_sets<ops::ColumnSum>({.in = x(), .total = fixed(1, cols)});
      check_sets<ops::Dropout>({.in = x(), .keys = keys, .out = x()}, {0.3F, 0xFFFFFFF0});
      check_sets<ops::Dropout>({.in = x(), .keys = keys, .addend = x(), .out = x()}, {0.1F, 17});
      check_sets<ops::Dropout>({.in = x(), .keys = keys, .addend = in_place(x()), .out = x()},
                               {0.1F, 17});
      check_sets<ops::SplitKeys>({.keys = keys, .out = random_keys(rows, cols / 2)},
                                 {0, 0xFFFFFFF0});
      check_sets<ops::RmsNorm>(
          {.x = x(), .weight = fixed(1, cols), .y = x(), .rstd = tokens(rows, 1)}, {0.01F});
      for (const auto& [bias, addend] :
           {std::pair{fixed(1, cols), x()}, {Operand{}, x()}, {fixed(1, cols), Operand{}}}) {
        check_sets<ops::Residual>({.x = x(), .bias = bias, .addend = addend});
        check_sets<ops::ResidualNorm>({.x = x(),
                                       .bias = bias,
                                       .addend = addend,
                                       .weight = fixed(1, cols),
                                       .y = x(),
                                       .rstd = tokens(rows, 1)},
                                      {0.01F});
      }
      check_sets<ops::RmsNormBackward>(
          {.dy = x(), .x = x(), .weight = fixed(1, cols), .rstd = tokens(rows, 1), .dx = x()});
      check_sets<ops::RmsNormBackward>({.dy = x(),
                                        .x = x(),
                                        .weight = fixed(1, cols),
                                        .rstd = tokens(rows, 1),
                                        .addend = x(),
                                        .dx = x(),
                                        .dweight = fixed(1, cols)});
      check_sets<ops::RopeTable>({.positions = indices(rows, 100000), .table = tokens(rows, 6)},
                                 {{1, 0.03F, 1e-4F}});
      for (const bool inverse : {false, true}) {
        check_sets<ops::Rope>({.x = tokens(rows, 3 * cols, dtype), .table = tokens(rows, cols)},
                              {inverse});
      }
      check_sets<ops::Scale>({.in = x(), .factor = fixed(1, 1), .addend = x(), .out = x()},
                             {0.3F, 1});
    }
  }
}

TEST_CASE("any one operand may start or stride off a vector's alignment") {
  seed_inputs();
  const Operand x = tokens(5, 32, BF16);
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
  const OperandsOf<ops::Attention, Operand> forward{
      .q = q, .k = k, .v = v, .row_ends = ends, .out = q, .logsumexp = tokens(5, 2)};
  const auto backward = backward_of(forward, check_sets<ops::Attention>(forward, two_heads), dout);
  const Example examples[] = {
      example_of<ops::GatherRows>({.table = fixed(3, 32), .index = three, .out = x, .addend = x}),
      example_of<ops::ScatterAddRows>({.table = fixed(3, 32), .index = three, .in = x}),
      example_of<ops::ColumnSum>({.in = x, .total = flat}),
      example_of<ops::Dropout>(
          {.in = x, .keys = integers(at::randint(99, {5, 2})), .addend = x, .out = x}, {0.5F, 0}),
      example_of<ops::Residual>({.x = x, .bias = flat, .addend = x}),
      example_of<ops::ResidualNorm>(
          {.x = x, .bias = flat, .addend = x, .weight = flat, .y = x, .rstd = rstd}, {0.01F}),
      example_of<ops::RmsNormBackward>({.dy = tokens(5, 32, BF16),
                                        .x = x,
                                        .weight = flat,
                                        .rstd = rstd,
                                        .addend = x,
                                        .dx = x,
                                        .dweight = flat}),
      example_of<ops::HeadNorm>({.x = x, .weight = of_head, .y = x, .rstd = tokens(5, 2)}, {0.01F}),
      example_of<ops::HeadNormBackward>({.dy = tokens(5, 32, BF16),
                                         .x = x,
                                         .weight = of_head,
                                         .rstd = tokens(5, 2),
                                         .dx = x,
                                         .dweight = of_head}),
      example_of<ops::LayerNorm>({.x = x, .weight = flat, .y = x, .rstd = rstd, .bias = flat},
                                 {0.01F}),
      example_of<ops::LayerNormBackward>({.dy = tokens(5, 32, BF16),
                                          .x = x,
                                          .weight = flat,
                                          .rstd = rstd,
                                          .addend = x,
                                          .dx = x,
                                          .dweight = flat}),
      example_of<ops::Scale>({.in = x, .addend = x, .out = x}, {0.3F}),
      example_of<ops::Rope>({.x = x, .table = tokens(5, 16)}),
      example_of<ops::Activate>({.in = x, .up = x, .out = x}),
      example_of<ops::ActivateBackward>({.in = x, .up = x, .dout = x, .din = x, .dup = x}),
      example_of<ops::Attention>(forward, two_heads),
      example_of<ops::AttentionBackward>(backward, two_heads),
      example_of<ops::Sum>({.in = flat, .total = fixed(1, 1, F64)}),
      example_of<ops::AdamW>({.weight = flat,
                              .gradient = flat,
                              .mean = flat,
                              .variance = flat,
                              .copy = fixed(1, 32, BF16)})};
  for (const Example& aligned : examples) {
    for (std::size_t i = 0; i < aligned.operands.size(); ++i) {
      CAPTURE(i);
      Example example = aligned;
      example.operands[i].offset = 1;
      check_sets(example);
      example = aligned;
      if (example.operands[i].margin == 0) continue;
      example.operands[i].margin = 1;
      check_sets(example);
    }
  }
}

TEST_CASE("more rows than a grid is high, and more frequencies than a launch carries") {
  seed_inputs();
  check_sets<ops::Activate>({.in = tokens(65536 + 9, 1), .out = tokens(65536 + 9, 1)});
  const Operand x = tokens(8192 + 9, 2);
  check_sets<ops::ColumnSum>(
      {.in = {x.values.round(), F32, Symbol::Tokens}, .total = {x.values.new_zeros({1, 2})}});
  std::vector<float> frequencies(130);
  std::iota(frequencies.begin(), frequencies.end(), 0.5F);
  check_sets<ops::RopeTable>({.positions = indices(3, 100), .table = tokens(3, 260)},
                             {frequencies});
}

TEST_CASE("ops on flat buffers") {
  seed_inputs();
  for (const int64_t size : {int64_t{1}, int64_t{77}, int64_t{2056}, tile::kAtenElements + 13}) {
    CAPTURE(size);
    const Operand positive{fixed(1, size).values.abs()};
    for (const bool squares : {false, true}) {
      const Operand total = fixed(1, 1, F64);
      const at::Tensor sum =
          check_sets<ops::Sum>({.in = positive, .total = total}, {squares}).total;
      check_close(sum, wide(total) + wide(positive).pow(squares ? 2 : 1).sum());
    }
    check_sets<ops::Add>({.in = fixed(1, size), .total = fixed(1, size)});
    for (const Operand& copy : {Operand{}, fixed(1, size, BF16)}) {
      check_sets<ops::AdamW>({.weight = fixed(1, size),
                              .gradient = fixed(1, size),
                              .mean = fixed(1, size),
                              .variance = positive,
                              .copy = copy},
                             {0.8, 0.95, 1e-3, 0.2, /*decoupled=*/copy.values.defined()});
    }
  }
}

}  // namespace
}  // namespace trimtab::test
