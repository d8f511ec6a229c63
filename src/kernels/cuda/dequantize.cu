// Packed weights to real numbers. The format is in ops/packed.h.

#include <numeric>

#include "kernels/cuda/decoder.h"
#include "ops/kinds/dequantize.h"

namespace trimtab::cuda::TRIMTAB_PLATFORM {
namespace {

template <class T, int N>
__global__ void dequantize_kernel(Decoder decoder, Matrix out) {
  for_own_packs<N>(1, out.cols,
                   [&](int64_t i, int64_t j) { store<T>(out, i, j, decoder.at<N>(j)); });
}

void dequantize(const CallOf<ops::Dequantize>& call) {
  const auto& layout = call.attrs;
  const Matrix out = call.out.block(0, 1, 0, layout.elements);
  with_pack(std::gcd(layout.elements, layout.block), {out}, [&]<class T, int N>(Pack<T, N>) {
    launch(dequantize_kernel<T, N>, thread_per_pack(1, out.cols / N), call.stream,
           Decoder(call.packed, layout), out);
  });
}

}  // namespace

void fuse_dequantize_kernel(KernelSet& set) { set.fuse<ops::Dequantize>(dequantize); }

}  // namespace trimtab::cuda::TRIMTAB_PLATFORM
