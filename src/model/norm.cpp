#include "model/norm.h"

namespace trimtab {

Normed norm_forward(Pass& pass, const Norm& norm, const View& x) {
  const std::string& name = pass.model.parameter(norm.weight).name;
  const Normed normed{pass.builder.activation_like(name + ".normed", x),
                      pass.builder.activation(name + ".rstd", DType::F32, x.rows, 1)};
  std::vector<View> operands{x, pass.weights.value({norm.weight}), normed.y, normed.rstd};
  if (!norm.bias.empty()) operands.push_back(pass.weights.value(norm.bias));
  pass.builder.emit(norm.bias.empty() ? OpKind::RmsNorm : OpKind::LayerNorm, std::move(operands),
                    NormAttrs{pass.model.architecture.norm_epsilon});
  return normed;
}

View norm_backward(Pass& pass, const Norm& norm, const View& x, const View& rstd, const View& dy,
                   const View& dresidual) {
  const View dx = pass.builder.activation_like(pass.model.parameter(norm.weight).name + ".dx", x);
  if (const View dbias = pass.weights.gradient(norm.bias))
    pass.builder.emit(OpKind::ColumnSum, {dy, dbias});
  pass.builder.emit(norm.bias.empty() ? OpKind::RmsNormBackward : OpKind::LayerNormBackward,
                    {dy, x, pass.weights.value({norm.weight}), rstd, dresidual, dx,
                     pass.weights.gradient({norm.weight})});
  return dx;
}

}  // namespace trimtab
