// The sets against the float64 reference, and that against ATen's own functions and autograd.

#include <ATen/ops/arange.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/gelu.h>
#include <ATen/ops/layer_norm.h>
#include <ATen/ops/tensor.h>

#include "kernel_harness.h"
#include "ops/kinds/activation.h"
#include "ops/kinds/dequantize.h"
#include "ops/kinds/norm.h"
#include "ops/kinds/rope.h"
#include "ops/kinds/transpose_heads.h"

namespace trimtab::test {
namespace {

using enum DType;

/// Calls body(dtype, rows, cols) for sizes that leave tails, fill vectors and span several blocks.
template <class Body>
void for_sizes(const Body& body) {
  seed_inputs();
  for (const DType dtype : {F32, BF16, F16}) {
    for (const auto& [rows, cols] : {std::pair<int64_t, int64_t>{0, 8},
                                     {1, 6},
                                     {tile::kAtenRows + 5, 22},
                                     {9, 48},
                                     {2, 2064}}) {
      INFO(std::string(name_of(dtype)), " ", rows, " by ", cols);
      body(dtype, rows, cols);
    }
  }
}

Operand like(Operand operand, const at::Tensor& values) {
  operand.values = values;
  return operand;
}

TEST_CASE("LayerNorm and its gradients") {
  for_sizes([](DType dtype, int64_t rows, int64_t cols) {
    const Operand x = tokens(rows, cols, dtype);
    x.values.add_(3);
    const Operand dy = tokens(rows, cols, dtype);
    const Operand addend = tokens(rows, cols, dtype);
    const Operand weight = fixed(1, cols);
    const Operand bias = fixed(1, cols);
    const auto forward = check_sets<ops::LayerNorm>(
        {.x = x, .weight = weight, .y = x, .rstd = tokens(rows, 1), .bias = bias}, {0.25F});
    const Operand rstd = like(tokens(rows, 1), forward.rstd);
    const auto alone = check_sets<ops::LayerNormBackward>(
        {.dy = dy, .x = x, .weight = weight, .rstd = rstd, .dx = x});
    const auto adding = check_sets<ops::LayerNormBackward>({.dy = dy,
                                                            .x = x,
                                                            .weight = weight,
                                                            .rstd = rstd,
                                                            .addend = addend,
                                                            .dx = x,
                                                            .dweight = bias});

    const at::Tensor in = leaf(x);
    const at::Tensor w = leaf(weight);
    const at::Tensor y = at::layer_norm(in, {cols}, w[0], wide(bias)[0], 0.25);
    y.mul(wide(dy)).sum().backward();
    check_close(forward.y, y);
    check_close(alone.dx, in.grad());
    check_close(adding.dx, in.grad() + wide(addend));
    check_close(adding.dweight, w.grad() + wide(bias));
  });
}

TEST_CASE("the norm of each head, and its gradients") {
  for_sizes([](DType dtype, int64_t rows, int64_t dim) {
    const int64_t heads = rows == 9 ? 1 : 3;
    const Operand x = tokens(rows, heads * dim, dtype);
    const Operand dy = tokens(rows, heads * dim, dtype);
    const Operand weight = fixed(1, dim);
    const Operand dweight = fixed(1, dim);
    const auto forward = check_sets<ops::HeadNorm>(
        {.x = x, .weight = weight, .y = x, .rstd = tokens(rows, heads)}, {0.25F});
    const Operand rstd = like(tokens(rows, heads), forward.rstd);
    const auto backward = check_sets<ops::HeadNormBackward>(
        {.dy = dy, .x = x, .weight = weight, .rstd = rstd, .dx = x, .dweight = dweight});

    const at::Tensor in = leaf(x);
    const at::Tensor w = leaf(weight);
    const at::Tensor each = in.view({rows * heads, dim});
    const at::Tensor y =
        (each / (each.square().sum(1, true) / dim + 0.25).sqrt() * w).view(in.sizes());
    y.mul(wide(dy)).sum().backward();
    check_close(forward.y, y);
    check_close(backward.dx, in.grad());
    check_close(backward.dweight, w.grad() + wide(dweight));
  });
}

TEST_CASE("the aten set declares its numbers for each of many heads") {
  const Operand x = tokens(tile::kAtenRows, 200);
  const Operand rstd = tokens(tile::kAtenRows, 100);
  run_op<ops::HeadNorm>(aten_bench(), {.x = x, .weight = fixed(1, 2), .y = x, .rstd = rstd},
                        {0.25F});
  run_op<ops::HeadNormBackward>(aten_bench(),
                                {.dy = x, .x = x, .weight = fixed(1, 2), .rstd = rstd, .dx = x});
}

at::Tensor by_aten(Activation function, const at::Tensor& x) {
  if (function == Activation::Identity) return x;
  if (function == Activation::Sigmoid) return x.sigmoid();
  if (function == Activation::Silu) return x * x.sigmoid();
  return at::gelu(x, function == Activation::GeluByTanh ? "tanh" : "none");
}

TEST_CASE("each activation as a gate, and its gradients") {
  using enum Activation;
  for_sizes([](DType dtype, int64_t rows, int64_t cols) {
    for (const auto& [function, scale] : {std::pair{Silu, 1},
                                          {Silu, 60},
                                          {Gelu, 1},
                                          {Gelu, 60},
                                          {GeluByTanh, 1},
                                          {GeluByTanh, 60},
                                          {Sigmoid, 1},
                                          {Identity, 1}}) {
      const Operand x = tokens(rows, cols, dtype);
      x.values.mul_(scale);
      const Operand up = tokens(rows, cols, dtype);
      const Operand dy = tokens(rows, cols, dtype);
      const at::Tensor in = leaf(x);
      const at::Tensor factor = leaf(up);
      const at::Tensor y = by_aten(function, in) * factor;
      y.mul(wide(dy)).sum().backward();
      check_close(check_sets<ops::Activate>({.in = x, .up = up, .out = x}, {function}).out, y);
      const auto back = check_sets<ops::ActivateBackward>(
          {.in = x, .up = up, .dout = dy, .din = x, .dup = x}, {function});
      check_close(back.din, in.grad());
      check_close(back.dup, factor.grad());
    }
  });
}

TEST_CASE("heads change their order") {
  for_sizes([](DType dtype, int64_t rows, int64_t dim) {
    const Operand x = tokens(rows, 6 * dim, dtype);
    std::vector<at::Tensor> heads;
    for (const int64_t head : {0, 3, 1, 4, 2, 5})
      heads.push_back(x.values.narrow(1, head * dim, dim));
    CHECK(check_sets<ops::TransposeHeads>({.in = x, .out = x}, {2, dim})
              .out.equal(at::cat(heads, 1)));
  });
}

TEST_CASE("a scaled RoPE on the first channels of each head") {
  seed_inputs();
  const Operand positions = integers(at::arange(5).unsqueeze(1));
  // Halves and heads that are whole vectors, and each that is not.
  for (const auto& [half, dim] : {std::pair<int64_t, int64_t>{8, 32}, {8, 21}, {3, 16}}) {
    std::vector<float> frequencies;
    for (int64_t j = 1; j <= half; ++j) frequencies.push_back(0.125F * static_cast<float>(j));
    const at::Tensor angles = wide(positions) * at::tensor(frequencies);
    Operand table = tokens(5, 2 * half);
    table.values =
        check_sets<ops::RopeTable>({.positions = positions, .table = table}, {frequencies, 1.5F})
            .table;
    for (const DType dtype : {F32, BF16}) {
      const Operand x = tokens(5, 3 * dim, dtype);
      const at::Tensor in = leaf(x);
      std::vector<at::Tensor> parts;
      for (const at::Tensor& head : in.split(dim, 1)) {
        const at::Tensor a = head.narrow(1, 0, half) * 1.5;
        const at::Tensor b = head.narrow(1, half, half) * 1.5;
        parts.insert(parts.end(), {a * angles.cos() - b * angles.sin(),
                                   b * angles.cos() + a * angles.sin(), head.slice(1, 2 * half)});
      }
      const at::Tensor y = at::cat(parts, 1);
      y.mul(wide(x)).sum().backward();
      check_close(check_sets<ops::Rope>({.x = x, .table = table}, {false, dim}).x, y);
      check_close(check_sets<ops::Rope>({.x = x, .table = table}, {true, dim}).x, in.grad());
    }
  }
}

/// The format as ops/packed.h states it, an element at a time.
at::Tensor unpacked(const PackedLayout& layout, const Operand& packed) {
  const auto* words = static_cast<const float*>(packed.values.const_data_ptr());
  const auto* bytes = static_cast<const std::uint8_t*>(packed.values.const_data_ptr());
  std::vector<float> values;
  for (int64_t i = 0; i < layout.elements; ++i) {
    volatile float scale = 0;
    if (layout.nested_block == 0) {
      scale = words[layout.scales() + i / layout.block];
    } else {
      scale = words[PackedLayout::kByteLevels + bytes[4 * layout.scales() + i / layout.block]] *
              words[layout.nested_scales() + i / layout.nested_block];
      scale = scale + words[PackedLayout::kOffset];
    }
    const int pair = bytes[4 * PackedLayout::kCodes + i / 2];
    values.push_back(words[PackedLayout::kLevels + (i % 2 == 0 ? pair / 16 : pair % 16)] * scale);
  }
  return at::tensor(values);
}

void check_unpacking(const PackedLayout& layout, const Operand& out,
                     const std::vector<Bench>& sets) {
  INFO(layout.elements, " ", layout.block, " ", layout.nested_block, " ",
       std::string(name_of(out.dtype)));
  const Operand packed = random_packed(layout);
  const at::Tensor expected = unpacked(layout, packed).to(out.values.dtype());
  for (const Bench& bench : sets) {
    INFO(label_of(bench));
    CHECK(run_op<ops::Dequantize>(bench, {.packed = packed, .out = out}, layout)
              .out.flatten()
              .equal(expected));
  }
}

TEST_CASE("every set unpacks NF4 to the same bits") {
  seed_inputs();
  using Sizes = std::pair<int64_t, int64_t>;
  for (const DType dtype : {F32, BF16, F16}) {
    for (const auto& [rows, cols] : {Sizes{1, 1}, {7, 93}, {8, 136}}) {
      for (const auto& [block, nested] :
           {Sizes{64, 0}, {64, 256}, {64, 16384}, {1, 0}, {1, 1}, {4, 32}, {1024, 0}})
        check_unpacking({rows * cols, block, nested}, fixed(rows, cols, dtype), benches());
    }
    Operand misaligned = fixed(2, 64, dtype);
    misaligned.offset = 1;
    check_unpacking({128, 64, 0}, misaligned, benches());
  }
  // More than a piece of the aten set's, and enough for several threads.
  constexpr int64_t kLarge = tile::kAtenElements + 16384 + 77;
  for (const int64_t nested : {int64_t{0}, int64_t{16384}, 2 * tile::kAtenElements})
    check_unpacking({kLarge, 64, nested}, fixed(1, kLarge, BF16),
                    {benches().front(), aten_bench()});
}

TEST_CASE("NF4 blocks that the kernels would misread are refused") {
  for (const PackedLayout& layout : {PackedLayout{96, 48}, {96, 8, 24}, {96, 8, 4}}) {
    CHECK_THROWS_WITH(
        run_op<ops::Dequantize>(aten_bench(),
                                {.packed = random_packed(layout), .out = fixed(1, 96)}, layout),
        doctest::Contains("powers of two"));
  }
}

}  // namespace
}  // namespace trimtab::test
