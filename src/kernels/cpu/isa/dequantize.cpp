// Packed weights to real numbers, whole or on their way into a matmul's panels.

#include "ops/kinds/dequantize.h"

#include "kernels/cpu/isa/decoder.h"
#include "kernels/cpu/isa/multiply.h"
#include "ops/kinds/packed_matmul.h"

namespace trimtab::cpu::TRIMTAB_ISA {
namespace {

void dequantize(const CallOf<ops::Dequantize>& call) {
  const Decoder decoder(call.attrs, call.packed);
  with_type(call.out.dtype, [&]<class T>(T) {
    parallel_ranges(call.attrs.elements, 1, [&](int64_t begin, int64_t end) {
      decoder.decode(begin, end - begin, call.out.row<T>(0) + begin);
    });
  });
}

void packed_matmul(const CallOf<ops::PackedMatmul>& call, Bf16Method method) {
  const Decoder decoder(call.attrs.layout, call.packed);
  const int64_t cols = call.attrs.transpose_b ? call.a.cols : call.out.cols;
  const auto decode = [&](int64_t row, int64_t col, const Matrix& block) {
    decoder.decode_block(row, col, cols, block);
  };
  multiply({{.a = call.a,
             .b = {.dtype = call.a.dtype},
             .bias = call.bias,
             .addend = call.addend,
             .out = call.out},
            call,
            {.transpose_b = call.attrs.transpose_b, .thin = call.attrs.thin},
            {.tiles = call.scratch.tiles}},
           method, {.make_b = decode, .staging = call.scratch.decoded});
}

}  // namespace

void add_dequantize_kernels(KernelSet& set) {
  set.add<ops::Dequantize>(dequantize);
  with_method(set.bf16, [&]<Bf16Method kMethod> {
    set.add<ops::PackedMatmul>([](const auto& call) { packed_matmul(call, kMethod); });
  });
}

}  // namespace trimtab::cpu::TRIMTAB_ISA
