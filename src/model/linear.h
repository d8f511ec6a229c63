#pragma once

// A linear layer and its LoRA adapters: y = x W' + bias + scale dropout(x) A' B'.

#include <vector>

#include "model/dora.h"
#include "ops/kinds/matmul.h"

namespace trimtab {

struct LinearResult {
  View y;
  std::vector<Adapted> adapted;  ///< Of each adapter.
};

/// Any residual is added to y after any dropout. x has all tokens, and so has y unless the
/// layer is partial: then it is summed over the tensor group, and is part of the residual stream.
LinearResult linear_forward(Pass& pass, const Linear& linear, const View& input,
                            const Onto& onto = {});

/// Adds to the gradients of what trains, and returns that of x: unless the layer is partial, summed
/// over the tensor group as a part of the residual stream's.
View linear_backward(Pass& pass, const Linear& linear, const View& input,
                     const std::vector<Adapted>& adapted, const View& doutput);

/// The same of a layer that is not partial, but it returns only the rank's term of that sum.
View linear_backward_term(Pass& pass, const Linear& linear, const View& x,
                          const std::vector<Adapted>& adapted, const View& dy);

/// Emits a matmul whose b is these weights, one below the other.
void multiply_weights(Pass& pass, const Fused& weights, OperandsOf<ops::Matmul> operands,
                      bool transpose_b);

inline bool drops(const Pass& pass, const Lora& lora) { return pass.training && lora.dropout > 0; }

/// The op takes the mask of the rank's own channels.
template <class Kind>
void emit_dropping(Pass& pass, const Lora& lora, const OperandsOf<Kind>& operands) {
  pass.builder.emit<Kind>(operands, {lora.dropout, lora.first_dropout_channel},
                          {.cut = pass.model.parameter(lora.a).cols.cut()});
}

/// An adapter's first half, dropout(x) A'.
View lora_reduce(Pass& pass, const Lora& lora, const View& x);

/// The backward of `lora_reduce`: adds to A's gradient and to `dx`.
void lora_reduce_backward(Pass& pass, const Lora& lora, const View& x, const View& dreduced,
                          const View& dx);

}  // namespace trimtab
