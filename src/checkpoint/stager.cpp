#include "checkpoint/stager.h"

namespace trimtab {

void Stager::put(const Slab& slab, const Matrix& values) {
  const int64_t room = slab.parameter->cols.size;
  slab.in_box.for_stretches(room, [&](int64_t first, int64_t done, int64_t count) {
    zero_up_to(slab.box_offset + first);
    const Matrix in = values.block(0, 1, done, count);
    const Matrix out = operand_.block(0, 1, filled_, count);
    if (in.dtype == DType::I32) {
      std::copy_n(in.row<std::int32_t>(0), count, out.row<std::int32_t>(0));
    } else {
      kernels_.convert(in, out);
    }
    filled_ += count;
  });
}

void Stager::zero_the_rest() { zero_up_to(operand_.cols); }

void Stager::zero_up_to(int64_t end) {
  if (end == filled_) return;
  const Matrix padding = operand_.block(0, 1, filled_, end - filled_);
  kernels_.zero(padding);
  filled_ = end;
}

Matrix Stager::take(const Slab& slab) const {
  const Matrix values = staging_.matrix(1, slab.range.count);
  const int64_t room = slab.parameter->cols.size;
  slab.in_box.for_stretches(room, [&](int64_t first, int64_t done, int64_t count) {
    kernels_.convert(operand_.block(0, 1, slab.box_offset + first, count),
                     values.block(0, 1, done, count));
  });
  return values;
}

}  // namespace trimtab
