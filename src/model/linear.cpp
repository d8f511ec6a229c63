#include "model/linear.h"

namespace trimtab {
namespace {

bool drops(const Pass& pass) { return pass.training && pass.model.lora_dropout > 0; }

DropoutAttrs dropout_of(const Pass& pass, const Lora& lora) {
  return {pass.model.lora_dropout, lora.first_dropout_channel};
}

/// The mask follows from the keys, so the backward draws it again instead of keeping a copy of x.
View dropped(Pass& pass, const Lora& lora, const View& x, const View& keys) {
  if (!drops(pass)) return x;
  const View out = pass.builder.activation_like(lora.module + ".dropped", x);
  pass.builder.emit(OpKind::Dropout, {x, keys, {}, out}, dropout_of(pass, lora));
  return out;
}

/// out += alpha a b
void accumulate(Pass& pass, const View& a, const View& b, const View& out, MatmulAttrs attrs) {
  pass.builder.emit(OpKind::Matmul, {a, b, {}, out, out}, attrs);
}

}  // namespace

View lora_reduce(Pass& pass, const Lora& lora, const View& x, const View& keys) {
  const View a = pass.weights.value({lora.a});
  const View reduced =
      pass.builder.activation(lora.module + ".reduced", pass.dtype, x.rows, a.rows.capacity);
  pass.builder.emit(OpKind::Matmul, {dropped(pass, lora, x, keys), a, {}, {}, reduced},
                    MatmulAttrs{.transpose_b = true});
  return reduced;
}

void lora_reduce_backward(Pass& pass, const Lora& lora, const View& x, const View& keys,
                          const View& dreduced, const View& dx) {
  accumulate(pass, dreduced, dropped(pass, lora, x, keys), pass.weights.gradient({lora.a}),
             {.transpose_a = true});
  const View a = pass.weights.value({lora.a});
  if (!drops(pass)) {
    accumulate(pass, dreduced, a, dx, {});
    return;
  }
  const View ddropped = pass.builder.activation_like(lora.module + ".ddropped", x);
  pass.builder.emit(OpKind::Matmul, {dreduced, a, {}, {}, ddropped}, MatmulAttrs{});
  pass.builder.emit(OpKind::Dropout, {ddropped, keys, dx, dx}, dropout_of(pass, lora));
}

LinearResult linear_forward(Pass& pass, const Linear& linear, const View& x, const View& residual) {
  const View weight = pass.weights.value(linear.weight);
  LinearResult result{
      pass.builder.activation(linear.name, pass.dtype, x.rows, weight.rows.capacity), {}};
  pass.builder.emit(OpKind::Matmul,
                    {x, weight, pass.weights.value(linear.bias), residual, result.y},
                    MatmulAttrs{.transpose_b = true});
  for (const Lora& lora : linear.loras) {
    const View reduced = lora_reduce(pass, lora, x, pass.inputs.keys);
    const View b = pass.weights.value({lora.b});
    accumulate(pass, reduced, b, result.y.columns(lora.first_output, b.rows.capacity),
               {.transpose_b = true, .alpha = lora.scale});
    result.reduced.push_back(reduced);
  }
  return result;
}

View linear_backward(Pass& pass, const Linear& linear, const View& x,
                     const std::vector<View>& reduced, const View& dy) {
  if (const View dweight = pass.weights.gradient(linear.weight)) {
    accumulate(pass, dy, x, dweight, {.transpose_a = true});
  }
  if (const View dbias = pass.weights.gradient(linear.bias)) {
    pass.builder.emit(OpKind::ColumnSum, {dy, dbias});
  }
  const View dx = pass.builder.activation_like(linear.name + ".dx", x);
  pass.builder.emit(OpKind::Matmul, {dy, pass.weights.value(linear.weight), {}, {}, dx},
                    MatmulAttrs{});

  for (std::size_t i = 0; i < linear.loras.size(); ++i) {
    const Lora& lora = linear.loras[i];
    const View b = pass.weights.value({lora.b});
    const View dpart = dy.columns(lora.first_output, b.rows.capacity);
    accumulate(pass, dpart, reduced[i], pass.weights.gradient({lora.b}),
               {.transpose_a = true, .alpha = lora.scale});
    const View dreduced = pass.builder.activation_like(lora.module + ".dreduced", reduced[i]);
    pass.builder.emit(OpKind::Matmul, {dpart, b, {}, {}, dreduced},
                      MatmulAttrs{.alpha = lora.scale});
    lora_reduce_backward(pass, lora, x, pass.inputs.keys, dreduced, dx);
  }
  return dx;
}

}  // namespace trimtab
