#pragma once

#include "kernels/check/ops/dropout.h"
#include "ops/kinds/lora.h"

namespace trimtab::checks {

inline void lora_down(Formula& f) {
  const auto [probability, first] = f.attrs<DropoutAttrs>();
  const Exact mask = dropout_mask(f.values("keys"), first, f.values("x").size(1), probability);
  const Exact dropped = (f.in("x") * mask).kept_as(f.dtype("x"));
  if (f.has("out")) f.write("out", Terms::of(dropped, f.in("a").transposed()).total());
  if (f.has("da")) f.add_to("da", Terms::of(f.in("dout").transposed(), dropped));
  if (f.has("dx"))
    f.write("dx",
            f.in("dx") + Terms::of(f.in("dout"), f.in("a")).total().kept_as(f.dtype("x")) * mask);
}

/// The cuda set has a kernel for each of these ranks.
inline void lora_cases(Checker& c) {
  const DropoutAttrs attrs{0.3F, 17};
  const Operand x = c.tokens(c.sizes.width);
  const Operand keys = c.indices(INT32_MAX, 2);
  for (const int64_t rank : {8, 32, 56}) {
    const Operand a = c.fixed(rank, c.sizes.width, c.dtype);
    const Operand reduced = c.tokens(rank);
    c.run<ops::LoraDown>({.x = x, .keys = keys, .a = a, .out = reduced}, attrs);
    c.run<ops::LoraDownBackward>({.x = x,
                                  .keys = keys,
                                  .a = a,
                                  .dout = reduced,
                                  .da = c.fixed(rank, c.sizes.width),
                                  .dx = c.tokens(c.sizes.width)},
                                 attrs);
  }
}

inline OpChecks lora_checks() {
  return {{{ops::LoraDown::kName, lora_down}, {ops::LoraDownBackward::kName, lora_down}},
          lora_cases};
}

}  // namespace trimtab::checks
