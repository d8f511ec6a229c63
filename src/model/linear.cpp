#include "model/linear.h"

#include "model/tensor_group.h"
#include "ops/kinds/column_sum.h"
#include "ops/kinds/dropout.h"
#include "ops/kinds/matmul.h"
#include "ops/kinds/residual.h"

namespace trimtab {
namespace {

bool drops(const Pass& pass, const Lora& lora) { return pass.training && lora.dropout > 0; }

/// out = mask in + addend
void drop(Pass& pass, const Lora& lora, const View& in, const View& keys, const View& addend,
          const View& out) {
  pass.builder.emit<ops::Dropout>({.in = in, .keys = keys, .addend = addend, .out = out},
                                  {lora.dropout, lora.first_dropout_channel},
                                  {.cut = pass.model.parameter(lora.a).cols.cut()});
}

/// The mask follows from the keys, so the backward draws it again instead of keeping a copy of x.
View dropped(Pass& pass, const Lora& lora, const View& x, const View& keys) {
  if (!drops(pass, lora)) return x;
  const View out = pass.builder.activation_like(lora.module + ".dropped", x);
  drop(pass, lora, x, keys, {}, out);
  return out;
}

/// out += alpha a b
void accumulate(Pass& pass, const View& a, const View& b, const View& out, MatmulAttrs attrs) {
  pass.builder.emit<ops::Matmul>({.a = a, .b = b, .addend = out, .out = out}, attrs);
}

/// The outputs, or the rank's term of them, with those of the adapters.
LinearResult project(Pass& pass, const Linear& linear, const View& x, bool with_bias,
                     const View& addend) {
  LinearResult result{pass.builder.activation(linear.name, pass.dtype, x.rows, linear.outputs), {}};
  for (const Projection& projection : linear.projections) {
    const View weight = pass.weights.value(projection.weight);
    const View y = result.y.columns(projection.first_output, projection.outputs);
    const View bias = with_bias ? pass.weights.value(projection.bias) : View{};
    pass.builder.emit<ops::Matmul>({.a = x, .b = weight, .bias = bias, .addend = addend, .out = y},
                                   {.transpose_b = !pass.model.architecture.transposed});
  }
  for (const Lora& lora : linear.loras) {
    const View reduced = lora_reduce(pass, lora, x, pass.inputs.keys);
    const View b = pass.weights.value(lora.b);
    accumulate(pass, reduced, b, result.y.columns(lora.first_output, b.rows.capacity),
               {.transpose_b = true, .alpha = lora.scale});
    result.reduced.push_back(reduced);
  }
  return result;
}

/// Of a layer with one projection.
View bias_of(Pass& pass, const Linear& linear) {
  return pass.weights.value(linear.projections.front().bias);
}

}  // namespace

View lora_reduce(Pass& pass, const Lora& lora, const View& x, const View& keys) {
  const View a = pass.weights.value({lora.a});
  const View reduced =
      pass.builder.activation(lora.module + ".reduced", pass.dtype, x.rows, a.rows.capacity);
  pass.builder.emit<ops::Matmul>({.a = dropped(pass, lora, x, keys), .b = a, .out = reduced},
                                 {.transpose_b = true});
  return reduced;
}

void lora_reduce_backward(Pass& pass, const Lora& lora, const View& x, const View& keys,
                          const View& dreduced, const View& dx) {
  accumulate(pass, dreduced, dropped(pass, lora, x, keys), pass.weights.gradient({lora.a}),
             {.transpose_a = true});
  const View a = pass.weights.value({lora.a});
  if (!drops(pass, lora)) {
    accumulate(pass, dreduced, a, dx, {});
    return;
  }
  const View ddropped = pass.builder.activation_like(lora.module + ".ddropped", x);
  pass.builder.emit<ops::Matmul>({.a = dreduced, .b = a, .out = ddropped});
  drop(pass, lora, ddropped, keys, dx, dx);
}

LinearResult linear_forward(Pass& pass, const Linear& linear, const View& x, const View& residual) {
  if (!pass.drops(linear.dropout)) {
    // The cuda set adds the residual in the pass of the norm that follows.
    const bool adds_later =
        linear.partial || (residual && pass.builder.program().target.kernels == Kernels::Cuda);
    LinearResult result = project(pass, linear, x, !adds_later, adds_later ? View{} : residual);
    if (linear.partial) result.y = sum_tokens(pass, result.y);
    if (adds_later)
      pass.builder.emit<ops::Residual>(
          {.x = result.y, .bias = bias_of(pass, linear), .addend = residual});
    return result;
  }

  LinearResult result = project(pass, linear, x, !linear.partial, {});
  if (!linear.partial) {
    result.y = pass.dropped(linear.dropout, result.y, residual);
    return result;
  }
  // Each rank drops its own term, in which it has all tokens. The bias belongs to the first rank's.
  if (const View bias = bias_of(pass, linear)) {
    pass.builder.emit<ops::Residual>({.x = result.y, .bias = bias}, {},
                                     {.copies = pass.model.partition.tensor_ranks});
  }
  result.y = sum_tokens(pass, pass.dropped(linear.dropout, result.y));
  pass.builder.emit<ops::Residual>({.x = result.y, .addend = residual});
  return result;
}

View linear_backward(Pass& pass, const Linear& linear, const View& x,
                     const std::vector<View>& reduced, const View& doutput) {
  const View dy =
      pass.dropped(linear.dropout, linear.partial ? gather_tokens(pass, doutput) : doutput);
  const View dx = pass.builder.activation_like(linear.name + ".dx", x);
  for (const Projection& projection : linear.projections) {
    const bool transposed = pass.model.architecture.transposed;
    const View weight = pass.weights.value(projection.weight);
    const View dpart = dy.columns(projection.first_output, projection.outputs);
    if (const View dweight = pass.weights.gradient(projection.weight))
      accumulate(pass, transposed ? x : dpart, transposed ? dpart : x, dweight,
                 {.transpose_a = true});
    if (const View dbias = pass.weights.gradient(projection.bias))
      pass.builder.emit<ops::ColumnSum>({.in = dpart, .total = dbias});
    const View addend = projection.first_output == 0 ? View{} : dx;
    pass.builder.emit<ops::Matmul>({.a = dpart, .b = weight, .addend = addend, .out = dx},
                                   {.transpose_b = transposed});
  }

  for (std::size_t i = 0; i < linear.loras.size(); ++i) {
    const Lora& lora = linear.loras[i];
    const View b = pass.weights.value(lora.b);
    const View dpart = dy.columns(lora.first_output, b.rows.capacity);
    accumulate(pass, dpart, reduced[i], pass.weights.gradient(lora.b),
               {.transpose_a = true, .alpha = lora.scale});
    const View dreduced = pass.builder.activation_like(lora.module + ".dreduced", reduced[i]);
    pass.builder.emit<ops::Matmul>({.a = dpart, .b = b, .out = dreduced}, {.alpha = lora.scale});
    lora_reduce_backward(pass, lora, x, pass.inputs.keys, dreduced, dx);
  }
  return linear.partial ? dx : sum_tokens(pass, dx);
}

}  // namespace trimtab
