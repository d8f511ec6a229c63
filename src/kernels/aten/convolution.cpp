#include "ops/kinds/convolution.h"

#include "kernels/aten/tensors.h"

namespace trimtab::aten {
namespace {

/// The numbers of all filters that are for the token `back` before.
at::Tensor tap_of(const Matrix& filters, int64_t channels, int64_t back) {
  return tensor(filters).view({channels, -1}).select(1, -1 - back);
}

/// Calls body(back, first, terms) for each tap. `terms` is what the tokens from `first` on take
/// from those `back` before them, or after them; it is zero where that is another row.
void for_taps(const auto& call, int64_t taps, bool transposed, const Matrix& block, int64_t begin,
              const auto& body) {
  for (int64_t back = 0; back < taps; ++back) {
    const int64_t first = transposed ? begin : std::max(begin, back);
    const int64_t count =
        std::min(begin + block.rows, call.in.rows - (transposed ? back : 0)) - first;
    if (count <= 0) continue;
    const int64_t source = transposed ? first + back : first - back;
    const at::Tensor positions = tensor(call.positions.row_block(std::max(first, source), count));
    body(back, first,
         widened(call.in.row_block(source, count), call.scratch.blocks.second)
             .masked_fill_(positions.lt(back), 0));
  }
}

void convolution(const CallOf<ops::Convolution>& call) {
  const int64_t channels = call.in.cols;
  int64_t begin = 0;
  for_row_blocks(call.scratch.blocks.first, call.in, [&](const auto& block) {
    const Matrix out = block(call.out);
    const at::Tensor sums = tensor(call.scratch.blocks.first.matrix(out.rows, channels));
    call.bias ? sums.copy_(tensor(call.bias)) : sums.zero_();
    for_taps(call, call.weight.cols / channels, call.attrs.transposed, out, begin,
             [&](int64_t back, int64_t first, const at::Tensor& terms) {
               sums.narrow(0, first - begin, terms.size(0))
                   .addcmul_(terms, tap_of(call.weight, channels, back));
             });
    tensor(out).copy_(sums);
    begin += out.rows;
  });
}

void convolution_gradient(const CallOf<ops::ConvolutionGradient>& call) {
  const int64_t channels = call.in.cols;
  int64_t begin = 0;
  for_row_blocks(call.scratch.blocks.first, call.in, [&](const auto& block) {
    const at::Tensor dout = widened(block(call.dout), call.scratch.blocks.first);
    for_taps(call, call.dweight.cols / channels, /*transposed=*/false, block(call.dout), begin,
             [&](int64_t back, int64_t first, const at::Tensor& terms) {
               terms.mul_(dout.narrow(0, first - begin, terms.size(0)));
               tap_of(call.dweight, channels, back).add_(consume_column_sums(terms).squeeze(0));
             });
    begin += dout.size(0);
  });
}

}  // namespace

void add_convolution_kernels(KernelSet& set) {
  set.add<ops::Convolution>(convolution);
  set.add<ops::ConvolutionGradient>(convolution_gradient);
}

}  // namespace trimtab::aten
