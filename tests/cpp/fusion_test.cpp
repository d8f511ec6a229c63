// The products that decode or drop an operand on the way.

#include <ATen/ops/ones.h>

#include "kernel_harness.h"
#include "ops/kinds/lora.h"
#include "ops/kinds/packed_matmul.h"

namespace trimtab::test {
namespace {

using enum DType;
using Sizes = std::array<int64_t, 3>;

TEST_CASE("a matmul of packed weights has the bits of one of the unpacked") {
  seed_inputs();
  for (const KernelSet& set : cpu_kernel_sets()) {
    const Bench bench{set, {Device::Cpu, Kernels::Cpu, kThreads}};
    for (const auto& [m, n, k] :
         {Sizes{1, 1, 1}, {cpu_tile::kRows + 5, 37, 93}, {7, 450, 2 * cpu_tile::kDepth + 3}}) {
      for (const DType dtype : {F32, BF16}) {
        for (const bool transposed : {false, true}) {
          INFO(std::string(set.name), " ", k, " ", std::string(name_of(dtype)), " ", transposed);
          const PackedLayout layout{n * k, 64, transposed ? 256 : 0};
          const Operand packed = random_packed(layout);
          Operand b = transposed ? fixed(n, k, dtype) : fixed(k, n, dtype);
          b.values = run_op<ops::Dequantize>(bench, {.packed = packed, .out = b}, layout).out;
          const Operand a = tokens(m, k, dtype);
          const Operand out = tokens(m, n, dtype);
          const Operand bias = fixed(1, n);
          const at::Tensor expected =
              run_op<ops::Matmul>(bench, {a, b, bias, out, out}, {.transpose_b = transposed}).out;
          CHECK(run_op<ops::PackedMatmul>(bench, {a, packed, bias, out, out}, {layout, transposed})
                    .out.equal(expected));
        }
      }
    }
  }
}

TEST_CASE("an adapter's first half and its gradients, with dropout") {
  seed_inputs();
  constexpr int64_t kDeep = 2 * cpu_tile::kDepth + 8;
  const DropoutAttrs attrs{0.25F, 1000};
  for (const auto& [rows, width, rank] : {Sizes{0, 16, 8},
                                          {33, 45, 3},
                                          {19, kDeep, 16},
                                          {kDeep + 1, 72, 24},
                                          {17, 136, 64},
                                          {5, 8, 72}}) {
    for (const DType dtype : {F32, BF16}) {
      INFO(rows, " ", width, " ", std::string(name_of(dtype)));
      const Operand x = tokens(rows, width, dtype);
      const Operand keys = random_keys(rows);
      const Operand a = fixed(rank, width, dtype);
      const Operand reduced = tokens(rows, rank, dtype);
      const Operand da = fixed(rank, width);
      const Operand dx = tokens(rows, width, dtype);
      const auto forward = check_sets<ops::LoraDown>({x, keys, a, reduced}, attrs);
      const auto backward = check_sets<ops::LoraDownBackward>({x, keys, a, reduced, da, dx}, attrs);
      if (rank == 16) check_sets<ops::LoraDownBackward>({x, keys, a, reduced, da, {}}, attrs);
      if (rows == 0) continue;

      const Operand ones{at::ones({rows, width}), F32, Symbol::Tokens};
      const at::Tensor mask =
          run_op<ops::Dropout>(aten_bench(), {.in = ones, .keys = keys, .out = ones}, attrs).out;
      const at::Tensor input = leaf(x);
      const at::Tensor weight = leaf(a);
      const at::Tensor out = (input * mask).mm(weight.t());
      out.mul(wide(reduced)).sum().backward();
      check_close(forward.out, out);
      check_close(backward.da, wide(da) + weight.grad());
      check_close(backward.dx, wide(dx) + input.grad());
    }
  }
}

}  // namespace
}  // namespace trimtab::test
