#include "model/linear.h"

#include "model/supervised.h"
#include "model/tensor_group.h"
#include "ops/kinds/column_sum.h"
#include "ops/kinds/convert.h"
#include "ops/kinds/lora.h"
#include "ops/kinds/packed_matmul.h"
#include "ops/kinds/residual.h"

namespace trimtab {
namespace {

/// out += alpha a b
void accumulate(Pass& pass, const View& a, const View& b, const View& out, MatmulAttrs attrs) {
  pass.builder.emit<ops::Matmul>({.a = a, .b = b, .addend = out, .out = out}, attrs);
}

int64_t outputs_of(const Pass& pass, const Lora& lora) {
  int64_t outputs = 0;
  for (const ParameterId b : lora.b) outputs += pass.model.parameter(b).rows.size;
  return outputs;
}

int64_t adapted_outputs(const Pass& pass, const Linear& linear) {
  int64_t outputs = 0;
  for (const Lora& lora : linear.loras) outputs += outputs_of(pass, lora);
  return outputs;
}

bool has_dora(const Linear& linear) {
  return !linear.loras.empty() && !linear.loras.front().magnitude.empty();
}

/// An adapter's own of the outputs.
View outputs_of(const Pass& pass, const Lora& lora, const View& all) {
  return all.columns(lora.first_output, outputs_of(pass, lora));
}

LinearResult project_with_lora(Pass& pass, const Linear& linear, const View& x, bool with_bias,
                               const View& addend) {
  LinearResult result{pass.builder.activation(linear.name, linear.in_fp32 ? DType::F32 : pass.dtype,
                                              x.rows, linear.outputs),
                      {}};
  const auto adapt = [&](bool adding) {
    for (const Lora& lora : linear.loras) {
      const View reduced = result.adapted.emplace_back(Adapted{lora_reduce(pass, lora, x)}).reduced;
      const View b = pass.weights.value(lora.b);
      const View y = result.y.columns(lora.first_output, b.rows.capacity);
      pass.builder.emit<ops::Matmul>(
          {.a = reduced, .b = b, .addend = adding ? y : View{}, .out = y},
          {.transpose_b = true, .alpha = lora.scale});
    }
  };
  // Adapters that go first only write. The large matmul reads their terms behind its arithmetic,
  // and adds them before it rounds.
  const bool adapters_first = !addend && (!with_bias || linear.projections.front().bias.empty()) &&
                              adapted_outputs(pass, linear) == linear.outputs;
  if (adapters_first) adapt(/*adding=*/false);
  for (const Projection& projection : linear.projections) {
    const View y = result.y.columns(projection.first_output, projection.outputs);
    const View bias = with_bias ? pass.weights.value(projection.bias) : View{};
    multiply_weights(pass, projection.weight,
                     {.a = x, .bias = bias, .addend = adapters_first ? y : addend, .out = y},
                     /*transpose_b=*/!pass.model.architecture.transposed);
  }
  if (!adapters_first) adapt(/*adding=*/true);
  return result;
}

/// The outputs, or the rank's term of them, with those of the adapters.
LinearResult project(Pass& pass, const Linear& linear, const View& x, bool with_bias,
                     const View& addend) {
  if (!has_dora(linear)) return project_with_lora(pass, linear, x, with_bias, addend);
  LinearResult result = project_with_lora(pass, linear, x, /*with_bias=*/false, {});
  for (std::size_t i = 0; i < linear.loras.size(); ++i) {
    const Lora& lora = linear.loras[i];
    dora_forward(pass, linear, lora, x, outputs_of(pass, lora, result.y), result.adapted[i]);
  }
  for (const Projection& projection : linear.projections) {
    const View y = result.y.columns(projection.first_output, projection.outputs);
    const View bias = with_bias ? pass.weights.value(projection.bias) : View{};
    if (bias || addend) pass.builder.emit<ops::Residual>({.x = y, .bias = bias, .addend = addend});
  }
  return result;
}

/// The gradient of the outputs before DoRA's gains, if there are any.
View before_gains(Pass& pass, const Linear& linear, const std::vector<Adapted>& adapted,
                  const View& dy) {
  if (!has_dora(linear)) return dy;
  const View dz = pass.beside(dy, ".before_gains");
  if (adapted_outputs(pass, linear) < linear.outputs)
    pass.builder.emit<ops::Convert>({.in = dy, .out = dz});
  for (std::size_t i = 0; i < linear.loras.size(); ++i) {
    const Lora& lora = linear.loras[i];
    dora_backward(pass, lora, adapted[i], outputs_of(pass, lora, dy), outputs_of(pass, lora, dz));
  }
  return dz;
}

/// Of a layer with one projection.
View bias_of(Pass& pass, const Linear& linear) {
  return pass.weights.value(linear.projections.front().bias);
}

}  // namespace

void multiply_weights(Pass& pass, const Fused& weights, OperandsOf<ops::Matmul> operands,
                      bool transpose_b) {
  const std::vector<PackedMatrix> parts = pass.weights.packed(weights);
  if (parts.empty()) {
    operands.b = pass.weights.value(weights);
    pass.builder.emit<ops::Matmul>(operands,
                                   {.transpose_b = transpose_b, .thin = pass.generates()});
  }
  int64_t first = 0;
  for (const PackedMatrix& part : parts) {
    const auto columns = [&](const View& all) { return all ? all.columns(first, part.rows) : all; };
    OperandsOf<ops::PackedMatmul> own{operands.a, part.words, operands.bias, operands.addend,
                                      operands.out};
    if (transpose_b) {
      if (own.bias) own.bias = own.bias.piece(first, 1, part.rows);
      own.addend = columns(own.addend);
      own.out = columns(own.out);
    } else {
      own.a = columns(own.a);
      operands.bias = {};
      operands.addend = operands.out;
    }
    pass.builder.emit<ops::PackedMatmul>(own, {part.layout, transpose_b, pass.generates()});
    first += part.rows;
  }
}

View lora_reduce(Pass& pass, const Lora& lora, const View& x) {
  const View a = pass.weights.value({lora.a});
  const View reduced =
      pass.builder.activation(lora.module + ".reduced", pass.dtype, x.rows, a.rows.capacity);
  if (drops(pass, lora)) {
    emit_dropping<ops::LoraDown>(pass, lora,
                                 {.x = x, .keys = pass.keys_of(x), .a = a, .out = reduced});
  } else {
    pass.builder.emit<ops::Matmul>({.a = x, .b = a, .out = reduced}, {.transpose_b = true});
  }
  return reduced;
}

void lora_reduce_backward(Pass& pass, const Lora& lora, const View& x, const View& dreduced,
                          const View& dx) {
  const View da = pass.weights.gradient({lora.a});
  const View a = pass.weights.value({lora.a});
  if (drops(pass, lora)) {
    emit_dropping<ops::LoraDownBackward>(
        pass, lora,
        {.x = x, .keys = pass.keys_of(x), .a = a, .dout = dreduced, .da = da, .dx = dx});
  } else {
    accumulate(pass, dreduced, x, da, {.transpose_a = true});
    accumulate(pass, dreduced, a, dx, {});
  }
}

LinearResult linear_forward(Pass& pass, const Linear& linear, const View& input, const Onto& onto) {
  const View x = with_rows_of(pass, input, onto.stream);
  const View residual = onto.addend();
  if (!pass.drops(linear.dropout)) {
    // The cuda set adds the residual in the pass of the norm that follows.
    const bool adds_later =
        linear.partial || (residual && pass.builder.program().target.kernels == Kernels::Cuda);
    LinearResult result = project(pass, linear, x, !adds_later, adds_later ? View{} : residual);
    if (linear.partial) result.y = sum_tokens(pass, result.y);
    if (const View bias = adds_later ? bias_of(pass, linear) : View{};
        adds_later && (bias || residual))
      pass.builder.emit<ops::Residual>({.x = result.y, .bias = bias, .addend = residual});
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
  if (residual) pass.builder.emit<ops::Residual>({.x = result.y, .addend = residual});
  return result;
}

View linear_backward(Pass& pass, const Linear& linear, const View& input,
                     const std::vector<Adapted>& adapted, const View& doutput) {
  const View x = with_rows_of(pass, input, doutput);
  const View dy =
      pass.dropped(linear.dropout, linear.partial ? gather_tokens(pass, doutput) : doutput);
  const View dx = linear_backward_term(pass, linear, x, adapted, dy);
  return with_rows_of(pass, linear.partial ? dx : sum_tokens(pass, dx), input);
}

View linear_backward_term(Pass& pass, const Linear& linear, const View& x,
                          const std::vector<Adapted>& adapted, const View& dy) {
  const View dx = pass.builder.activation_like(linear.name + ".dx", x);
  const View dz = before_gains(pass, linear, adapted, dy);
  const bool apart = has_dora(linear) && drops(pass, linear.loras.front());
  for (const Projection& projection : linear.projections) {
    const bool transposed = pass.model.architecture.transposed;
    const View dpart = (apart ? dy : dz).columns(projection.first_output, projection.outputs);
    if (const View dweight = pass.weights.gradient(projection.weight))
      accumulate(pass, transposed ? x : dpart, transposed ? dpart : x, dweight,
                 {.transpose_a = true});
    if (const View dbias = pass.weights.gradient(projection.bias))
      pass.builder.emit<ops::ColumnSum>(
          {.in = dy.columns(projection.first_output, projection.outputs), .total = dbias});
    const View addend = projection.first_output == 0 ? View{} : dx;
    multiply_weights(pass, projection.weight, {.a = dpart, .addend = addend, .out = dx},
                     /*transpose_b=*/transposed);
  }

  for (std::size_t i = 0; i < linear.loras.size(); ++i) {
    const Lora& lora = linear.loras[i];
    const View b = pass.weights.value(lora.b);
    const View dpart = outputs_of(pass, lora, dz);
    const View& reduced = adapted[i].reduced;
    accumulate(pass, dpart, reduced, pass.weights.gradient(lora.b),
               {.transpose_a = true, .alpha = lora.scale});
    const View dreduced = pass.builder.activation_like(lora.module + ".dreduced", reduced);
    pass.builder.emit<ops::Matmul>({.a = dpart, .b = b, .out = dreduced}, {.alpha = lora.scale});
    lora_reduce_backward(pass, lora, x, dreduced, dx);
    if (apart) dora_dropped_backward(pass, lora, adapted[i], outputs_of(pass, lora, dy), dx);
  }
  return dx;
}

}  // namespace trimtab
