#include "ops/cost.h"

#include <algorithm>

namespace trimtab {

double Batch::rows_of(const View& view) const {
  const int64_t most = view.rows.capacity;
  const int64_t counts[] = {most,
                            tokens,
                            supervised,
                            rows,
                            ceil_div(tokens, tensor_ranks),
                            sequence_tokens,
                            most,
                            keys,
                            std::min(keys, most),
                            std::min(keys, most),
                            most,
                            sequence_tokens};
  return static_cast<double>(counts[static_cast<std::size_t>(view.rows.symbol)]);
}

double bytes_of(const View& view, const Contents& contents, int tensor_ranks) {
  return Batch{contents, tensor_ranks}.rows_of(view) *
         static_cast<double>(view.cols * size_of(view.dtype));
}

Work work_of(const Op& op, const Contents& contents, int tensor_ranks) {
  Work work{.flops = op.spec->flops(op, {contents, tensor_ranks})};
  const std::vector<View> touched = op.spec->touched(op);
  for (std::size_t i = 0; i < touched.size(); ++i) {
    const Access access = op.spec->operands[i].access;
    const int passes = (reads(access) ? 1 : 0) + (writes(access) ? 1 : 0);
    if (touched[i]) work.bytes += passes * bytes_of(touched[i], contents, tensor_ranks);
  }
  return work;
}

}  // namespace trimtab
