#include "model/attend.h"

#include <utility>

#include "model/cache.h"
#include "model/long_row.h"
#include "model/sequences.h"

namespace trimtab {
namespace {

void take_sequences(Pass& pass, auto& operands) {
  const auto whole = pass.generates() ? with_earlier_tokens : by_sequence;
  operands.k = whole(pass, operands.k);
  operands.v = whole(pass, operands.v);
  operands.key_ends = pass.cache.key_ends;
  operands.row_ends = pass.inputs.row_ends;
  if (pass.inputs.sources) operands.key_ends = pass.inputs.sequence_ends;
}

}  // namespace

void attend(Pass& pass, OperandsOf<ops::Attention> operands, const AttentionAttrs& attrs,
            int shared_as) {
  if (pass.long_row != nullptr) {
    pass.long_row->attend(pass, operands, attrs, shared_as);
    return;
  }
  take_sequences(pass, operands);
  pass.builder.emit<ops::Attention>(operands, attrs);
}

void attend_backward(Pass& pass, OperandsOf<ops::AttentionBackward> operands,
                     const AttentionAttrs& attrs, int shared_as) {
  if (pass.long_row != nullptr) {
    pass.long_row->attend_backward(pass, operands, attrs, shared_as);
    return;
  }
  take_sequences(pass, operands);
  const View dk = std::exchange(operands.dk, room_by_sequence(pass, operands.dk));
  const View dv = std::exchange(operands.dv, room_by_sequence(pass, operands.dv));
  pass.builder.emit<ops::AttentionBackward>(operands, attrs);
  sum_copies(pass, operands.dk, dk);
  sum_copies(pass, operands.dv, dv);
}

}  // namespace trimtab
