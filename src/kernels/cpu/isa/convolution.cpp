#include "ops/kinds/convolution.h"

#include "kernels/cpu/isa/vector.h"

namespace trimtab::cpu::TRIMTAB_ISA {
namespace {

/// Calls body(filter's number, copy's number). The copy's row j is for the token j before.
void for_taps(const Matrix& filters, const Matrix& copy, const auto& body) {
  for (int64_t channel = 0; channel < copy.cols; ++channel) {
    float* filter = filters.row<float>(0) + channel * copy.rows;
    for (int64_t j = 0; j < copy.rows; ++j)
      body(filter[copy.rows - 1 - j], copy.row<float>(j)[channel]);
  }
}

void convolution(const CallOf<ops::Convolution>& call) {
  const Matrix taps = call.scratch.taps.matrix(call.weight.cols / call.in.cols, call.in.cols);
  for_taps(call.weight, taps, [](float stored, float& copy) { copy = stored; });
  const bool transposed = call.attrs.transposed;
  const int64_t step = transposed ? call.in.stride : -call.in.stride;
  const float* bias = call.bias.row<float>(0);
  for_rows(call.in, [&]<class T>(T, int64_t i) {
    int64_t reach = 1;  // the tokens that are in this one's row
    for (; reach < taps.rows; ++reach) {
      const int64_t later = transposed ? i + reach : i;
      if (later >= call.in.rows || *call.positions.row<std::int32_t>(later) < reach) break;
    }
    const T* in = call.in.row<T>(i);
    T* out = call.out.row<T>(i);
    for_vectors(call.in.cols, [=](int64_t c, auto lanes) {
      Vec sum = bias != nullptr ? load(bias + c, lanes) : Vec(0);
      for (int64_t j = 0; j < reach; ++j)
        sum = sum + load(in + j * step + c, lanes) * load(taps.row<float>(j) + c, lanes);
      store(out + c, sum, lanes);
    });
  });
}

void convolution_gradient(const CallOf<ops::ConvolutionGradient>& call) {
  const Matrix sums = call.scratch.taps.matrix(call.dweight.cols / call.in.cols, call.in.cols);
  std::fill_n(sums.row<float>(0), call.dweight.cols, 0.0F);
  for_column_ranges(call.in, [&]<class T>(T, int64_t first, int64_t count) {
    for (int64_t i = 0; i < call.in.rows; ++i) {
      const int64_t position = *call.positions.row<std::int32_t>(i);
      const T* d = call.dout.row<T>(i) + first;
      for (int64_t j = 0; j < sums.rows && j <= position; ++j) {
        const T* in = call.in.row<T>(i - j) + first;
        float* sum = sums.row<float>(j) + first;
        for_vectors(count, [=](int64_t c, auto lanes) {
          store(sum + c, load(sum + c, lanes) + load(in + c, lanes) * load(d + c, lanes), lanes);
        });
      }
    }
  });
  for_taps(call.dweight, sums, [](float& total, float sum) { total += sum; });
}

}  // namespace

void add_convolution_kernels(KernelSet& set) {
  set.add<ops::Convolution>(convolution);
  set.add<ops::ConvolutionGradient>(convolution_gradient);
}

}  // namespace trimtab::cpu::TRIMTAB_ISA
