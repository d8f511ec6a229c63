#include "model/dora.h"

#include "model/linear.h"
#include "ops/kinds/convert.h"
#include "ops/kinds/dora.h"

namespace trimtab {
namespace {

/// Calls body(index, first output, outputs) for each run of outputs that a tensor group cuts.
void for_parts(const Pass& pass, const Lora& lora, const auto& body) {
  int64_t first = 0;
  for (std::size_t i = 0; i < lora.b.size(); ++i) {
    const int64_t count = pass.model.parameter(lora.b[i]).rows.size;
    body(i, first, count);
    first += count;
  }
}

void find_gains(Pass& pass, const Linear& linear, const Lora& lora, const Adapted& saved) {
  const View a = pass.weights.value({lora.a});
  const View gram = pass.room(lora.module + ".gram", a.dtype, a.rows, a.rows.capacity);
  pass.builder.emit<ops::Matmul>({.a = a, .b = a, .out = gram}, {.transpose_b = true});
  for_parts(pass, lora, [&](std::size_t i, int64_t first, int64_t count) {
    const View b = pass.weights.value({lora.b[i]});
    const View products = pass.room(lora.module + ".products", a.dtype, a.rows, count);
    multiply_weights(pass, {lora.weight[i]}, {.a = a, .out = products},
                     /*transpose_b=*/!pass.model.architecture.transposed);
    pass.builder.emit<ops::Matmul>({.a = gram, .b = b, .addend = products, .out = products},
                                   {.transpose_b = true, .alpha = lora.scale / 2});
    if (linear.partial)
      pass.builder.all_reduce(products.piece(0, 1, products.span()), Axis::Tensor);
    pass.builder.emit<ops::DoraGains>(
        {pass.weights.value({lora.magnitude[i]}), pass.weights.value({lora.squares[i]}), b,
         products, saved.gains.piece(first, 1, count),
         saved.inverse_lengths.piece(first, 1, count)},
        {lora.scale});
  });
}

}  // namespace

void dora_forward(Pass& pass, const Linear& linear, const Lora& lora, const View& x, const View& y,
                  Adapted& saved) {
  saved.gains = pass.room(lora.module + ".gains", DType::F32, {1}, y.cols);
  saved.inverse_lengths = pass.room(lora.module + ".inverse_lengths", DType::F32, {1}, y.cols);
  find_gains(pass, linear, lora, saved);
  saved.z = pass.builder.activation_like(lora.module + ".z", y);
  if (drops(pass, lora)) {
    const View dropped = pass.beside(x, ".dropped");
    emit_dropping<ops::Dropout>(pass, lora, {.in = x, .keys = pass.keys_of(x), .out = dropped});
    pass.builder.emit<ops::Matmul>(
        {.a = saved.reduced, .b = pass.weights.value(lora.b), .out = saved.z},
        {.transpose_b = true, .alpha = lora.scale});
    for_parts(pass, lora, [&](std::size_t i, int64_t first, int64_t count) {
      const View z = saved.z.columns(first, count);
      multiply_weights(pass, {lora.weight[i]}, {.a = dropped, .addend = z, .out = z},
                       /*transpose_b=*/!pass.model.architecture.transposed);
    });
  } else {
    pass.builder.emit<ops::Convert>({.in = y, .out = saved.z});
  }
  pass.builder.emit<ops::ScaleColumns>({saved.z, saved.gains, y, y}, {.shift = -1});
}

void dora_backward(Pass& pass, const Lora& lora, const Adapted& saved, const View& dy,
                   const View& dz) {
  pass.builder.emit<ops::MagnitudeGradient>(
      {saved.z, dy, saved.inverse_lengths, pass.weights.gradient(lora.magnitude)});
  pass.builder.emit<ops::ScaleColumns>({.in = dy, .gains = saved.gains, .out = dz});
}

void dora_dropped_backward(Pass& pass, const Lora& lora, const Adapted& saved, const View& dy,
                           const View& dx) {
  const View dz = pass.beside(dy, ".of_z");
  const View ddropped = pass.beside(dx, ".dropped");
  pass.builder.emit<ops::ScaleColumns>({.in = dy, .gains = saved.gains, .out = dz}, {.shift = -1});
  for_parts(pass, lora, [&](std::size_t i, int64_t first, int64_t count) {
    multiply_weights(
        pass, {lora.weight[i]},
        {.a = dz.columns(first, count), .addend = i == 0 ? View{} : ddropped, .out = ddropped},
        /*transpose_b=*/pass.model.architecture.transposed);
  });
  emit_dropping<ops::Dropout>(pass, lora,
                              {.in = ddropped, .keys = pass.keys_of(dx), .addend = dx, .out = dx});
}

}  // namespace trimtab
