#pragma once

#include "ops/definition.h"

namespace trimtab {

struct TransposeHeadsAttrs {
  int64_t outer;
  int64_t head_dim;
};

namespace ops {

/// A token's channels [outer][inner][head_dim] become [inner][outer][head_dim].
struct TransposeHeads : Definition {
  static constexpr std::string_view kName = "transpose_heads";
  using Attrs = TransposeHeadsAttrs;
  template <class T>
  struct Operands {
    T in = operand<T>("in", Read);
    T out = operand<T>("out", Write);
  };

  static void check(const auto& op) {
    const auto [outer, head_dim] = op.attrs;
    expect_real("in", op.in);
    expect_like("out", op.out, op.in);
    require(outer > 0 && head_dim > 0 && op.in.cols % (outer * head_dim) == 0,
            "in must hold whole groups of heads",
            {{"in.cols", op.in.cols}, {"outer", outer}, {"head_dim", head_dim}});
  }
};

}  // namespace ops
}  // namespace trimtab
