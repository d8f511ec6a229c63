#include "kernels/call.h"

#include "core/text.h"
#include "trimtab/error.h"

namespace trimtab {

void reject_scratch(int64_t needed, int64_t planned) {
  throw InvalidProgram(
      cat("a kernel needs ", needed, " floats of scratch, but its op declares ", planned));
}

void Call::bind(std::span<Matrix> operands, std::span<Scratch> scratch) const {
  for (std::size_t i = 0; i < op.operands.size(); ++i) {
    if (op.operands[i]) operands[i] = binder.bind(op.operands[i]);
  }
  for (std::size_t i = 0; i < op.scratch.size(); ++i) {
    if (!op.scratch[i]) continue;
    const Matrix part = binder.bind(op.scratch[i]);
    scratch[i] = {part.row<float>(0), op.scratch[i].span(), part.device};
  }
}

}  // namespace trimtab
