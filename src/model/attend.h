#pragma once

// Attention's ops on a micro-batch, whose pairs may share a prefix. Only the keys and values of
// that are copied, and no copy is kept for the backward.

#include "model/pass.h"
#include "ops/kinds/attention.h"

namespace trimtab {

/// All operands have a row for each token. The rows' ends are filled in. `shared_as` is as in
/// LongRow.
void attend(Pass& pass, OperandsOf<ops::Attention> operands, const AttentionAttrs& attrs,
            int shared_as = -1);
void attend_backward(Pass& pass, OperandsOf<ops::AttentionBackward> operands,
                     const AttentionAttrs& attrs, int shared_as = -1);

}  // namespace trimtab
