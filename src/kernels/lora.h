#pragma once

// The first half of an adapter as separate passes, around one set's `drop` and `gemm`.

#include "kernels/gemm.h"
#include "ops/kinds/lora.h"

namespace trimtab::lora {

using Drop = void (*)(const CallOf<ops::Dropout>&);
using Multiply = void (*)(const Gemm&);

/// Returns dropout(x), in scratch.
template <Drop drop>
Matrix dropped(const auto& call) {
  const Matrix out = call.scratch.dropped.matrix(call.x.rows, call.x.cols, call.x.dtype);
  drop(CallOf<ops::Dropout>{{call.x, call.keys, {}, out}, call, call.attrs, call.scratch.blocks});
  return out;
}

template <Drop drop, Multiply gemm>
void down(const CallOf<ops::LoraDown>& call) {
  gemm({{.a = dropped<drop>(call), .b = call.a, .out = call.out},
        call,
        {.transpose_b = true},
        {.tiles = call.scratch.tiles}});
}

template <Drop drop, Multiply gemm>
void down_backward(const CallOf<ops::LoraDownBackward>& call) {
  const Matrix room = dropped<drop>(call);
  gemm({{.a = call.dout, .b = room, .addend = call.da, .out = call.da},
        call,
        {.transpose_a = true},
        {.tiles = call.scratch.tiles}});
  if (!call.dx) return;
  gemm({{.a = call.dout, .b = call.a, .out = room}, call, {}, {.tiles = call.scratch.tiles}});
  drop({{.in = room, .keys = call.keys, .addend = call.dx, .out = call.dx},
        call,
        call.attrs,
        call.scratch.blocks});
}

}  // namespace trimtab::lora
