#include "model/norm.h"

#include "ops/kinds/column_sum.h"
#include "ops/kinds/norm.h"

namespace trimtab {

Normed norm_forward(Pass& pass, const Norm& norm, const View& x) {
  const std::string& name = pass.model.parameter(norm.weight).name;
  const Normed normed{pass.builder.activation_like(name + ".normed", x),
                      pass.builder.activation(name + ".rstd", DType::F32, x.rows, 1)};
  const View weight = pass.weights.value({norm.weight});
  const NormAttrs attrs{pass.model.architecture.norm_epsilon};
  if (norm.bias.empty()) {
    pass.builder.emit<ops::RmsNorm>({.x = x, .weight = weight, .y = normed.y, .rstd = normed.rstd},
                                    attrs);
  } else {
    pass.builder.emit<ops::LayerNorm>({.x = x,
                                       .weight = weight,
                                       .y = normed.y,
                                       .rstd = normed.rstd,
                                       .bias = pass.weights.value(norm.bias)},
                                      attrs);
  }
  return normed;
}

View norm_backward(Pass& pass, const Norm& norm, const View& x, const View& rstd, const View& dy,
                   const View& dresidual) {
  const View dx = pass.builder.activation_like(pass.model.parameter(norm.weight).name + ".dx", x);
  if (const View dbias = pass.weights.gradient(norm.bias))
    pass.builder.emit<ops::ColumnSum>({.in = dy, .total = dbias});
  const OperandsOf<ops::RmsNormBackward> operands{.dy = dy,
                                                  .x = x,
                                                  .weight = pass.weights.value({norm.weight}),
                                                  .rstd = rstd,
                                                  .addend = dresidual,
                                                  .dx = dx,
                                                  .dweight = pass.weights.gradient({norm.weight})};
  pass.builder.emit(norm.bias.empty() ? make_op<ops::RmsNormBackward>(operands)
                                      : make_op<ops::LayerNormBackward>(operands));
  return dx;
}

}  // namespace trimtab
