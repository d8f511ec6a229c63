#pragma once

#include "kernels/call.h"
#include "ops/kinds/attention.h"

namespace trimtab {

using AttentionCall = CallOf<ops::Attention>;
using AttentionBackwardCall = CallOf<ops::AttentionBackward>;

inline const Matrix& key_ends_of(const AttentionCall& call) {
  return call.key_ends ? call.key_ends : call.row_ends;
}

/// What the backward has in common with the forward, and all of its scratch.
inline AttentionCall forward_part(const AttentionBackwardCall& call) {
  return {{.q = call.q,
           .k = call.k,
           .v = call.v,
           .row_ends = call.row_ends,
           .out = call.out,
           .logsumexp = call.logsumexp,
           .head_keys = call.head_keys,
           .key_ends = call.key_ends},
          call,
          call.attrs,
          call.scratch};
}

}  // namespace trimtab
