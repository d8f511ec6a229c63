#include "model/norm.h"

#include "model/tensor_group.h"
#include "ops/kinds/column_sum.h"
#include "ops/kinds/convert.h"
#include "ops/kinds/norm.h"
#include "ops/kinds/scale.h"
#include "ops/kinds/zero.h"

namespace trimtab {
namespace {

/// What multiplies the normed values: the stored weight, or zeros, plus the offset.
View gain(Pass& pass, const Fused& weight, float offset, int64_t width) {
  const View stored = pass.weights.value(weight);
  if (offset == 0) return stored;
  const View sum = pass.builder.activation("norm_gain", DType::F32, {1}, width);
  if (!stored) return pass.filled(sum, offset);
  pass.builder.emit<ops::Scale>({.in = stored, .out = sum}, {.shift = offset});
  return sum;
}

View gain(Pass& pass, const Norm& norm) {
  const Architecture& a = pass.model.architecture;
  return gain(pass, {norm.weight}, a.norm_offset, a.hidden);
}

View gain(Pass& pass, const HeadNorm& norm) {
  return gain(pass, norm.weight, norm.offset, norm.width);
}

}  // namespace

Normed norm_forward(Pass& pass, const Norm& norm, const View& x) {
  const std::string& name = pass.model.parameter(norm.weight).name;
  const Normed normed{pass.builder.activation_like(name + ".normed", x),
                      pass.builder.activation(name + ".rstd", DType::F32, x.rows, 1)};
  const View weight = gain(pass, norm);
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
                                                  .weight = gain(pass, norm),
                                                  .rstd = rstd,
                                                  .addend = dresidual,
                                                  .dx = dx,
                                                  .dweight = pass.weights.gradient({norm.weight})};
  pass.builder.emit(norm.bias.empty() ? make_op<ops::RmsNormBackward>(operands)
                                      : make_op<ops::LayerNormBackward>(operands));
  return dx;
}

NormedHeads norm_heads(Pass& pass, const HeadNorm& norm, const View& x, const View& y) {
  const View whole = norm.across_ranks ? among_zeros(pass, x) : x;
  if (whole != x) pass.builder.all_reduce(whole, Axis::Tensor);
  const View out = whole != x ? pass.beside(whole, ".normed") : y;
  const View rstd =
      pass.builder.activation("head_rstd", DType::F32, x.rows, whole.cols / norm.width);
  pass.builder.emit<ops::HeadNorm>({.x = whole, .weight = gain(pass, norm), .y = out, .rstd = rstd},
                                   {norm.epsilon});
  if (out != y) pass.builder.emit<ops::Convert>({.in = own_columns(pass, out), .out = y});
  return {whole, rstd};
}

void norm_heads_backward(Pass& pass, const HeadNorm& norm, const NormedHeads& saved, const View& dy,
                         const View& dx, const View& addend) {
  // The backward is linear, so each rank takes its own columns through it as a term.
  const auto widened = [&](const View& own) {
    return own && norm.across_ranks ? among_zeros(pass, own) : own;
  };
  const View out = saved.x.cols == dx.cols ? dx : pass.beside(saved.x, ".dx");
  pass.builder.emit<ops::HeadNormBackward>({.dy = widened(dy),
                                            .x = saved.x,
                                            .weight = gain(pass, norm),
                                            .rstd = saved.rstd,
                                            .addend = widened(addend),
                                            .dx = out,
                                            .dweight = pass.weights.gradient(norm.weight)});
  if (out == dx) return;
  pass.builder.all_reduce(out, Axis::Tensor);
  pass.builder.emit<ops::Convert>({.in = own_columns(pass, out), .out = dx});
}

}  // namespace trimtab
