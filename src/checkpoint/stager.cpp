#include "checkpoint/stager.h"

namespace trimtab {

void Stager::put(const Run& run, const Matrix& values) {
  const int64_t room = run.parameter->cols.size;
  run.in_box.for_stretches(room, [&](int64_t first, int64_t done, int64_t count) {
    zero_up_to(run.box_offset + first);
    const Matrix in = values.block(0, 1, done, count);
    const Matrix out = call_.matrices[0].block(0, 1, filled_, count);
    if (in.dtype == DType::I32) {
      std::copy_n(in.row<std::int32_t>(0), count, out.row<std::int32_t>(0));
    } else {
      kernels_.convert(in, out);
    }
    filled_ += count;
  });
}

void Stager::zero_the_rest() { zero_up_to(call_.matrices[0].cols); }

void Stager::zero_up_to(int64_t end) {
  if (end == filled_) return;
  const Matrix padding = call_.matrices[0].block(0, 1, filled_, end - filled_);
  kernels_[OpKind::Zero]({Op{OpKind::Zero, {}}, {}, 1, {padding}});
  filled_ = end;
}

Matrix Stager::take(const Run& run) const {
  const Matrix values = call_.scratch[0].matrix(1, run.range.count);
  const int64_t room = run.parameter->cols.size;
  run.in_box.for_stretches(room, [&](int64_t first, int64_t done, int64_t count) {
    kernels_.convert(call_.matrices[0].block(0, 1, run.box_offset + first, count),
                     values.block(0, 1, done, count));
  });
  return values;
}

}  // namespace trimtab
