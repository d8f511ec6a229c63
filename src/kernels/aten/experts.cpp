// The experts' arithmetic, one expert after another and in fp32. The host reads the offsets, and so
// waits for a GPU; the cuda set does neither.

#include "kernels/experts.h"

#include <ATen/ops/index_select.h>

#include "kernels/aten/dequantize.h"
#include "kernels/aten/gates.h"

namespace trimtab::aten {
namespace {

using at::Tensor;
using ops::GroupedBlock;

/// Calls body(expert, first row, rows) for blocks of each expert's routed rows.
void for_blocks(const auto& call, const auto& body) {
  const Tensor on_host = tensor(call.offsets).cpu();
  const std::int32_t* offsets = on_host.const_data_ptr<std::int32_t>() + call.attrs.first;
  for (int64_t e = 0; e < call.attrs.experts; ++e) {
    for (int64_t first = offsets[e]; first < offsets[e + 1]; first += GroupedBlock::kRows)
      body(e, first, std::min(GroupedBlock::kRows, offsets[e + 1] - first));
  }
}

Tensor widened(const RoutedRows& from, int64_t first, int64_t rows, const Scratch& part,
               const Scratch& spare) {
  if (!from.tokens) return aten::widened(from.values.row_block(first, rows), part);
  const Matrix copy = spare.matrix(rows, from.values.cols, from.values.dtype);
  Tensor picked = tensor(copy);
  at::index_select_out(picked, tensor(from.values), 0,
                       tensor(from.tokens.row_block(first, rows)).squeeze(1));
  return aten::widened(copy, part);
}

/// Some lines of the stack of matrices, in fp32.
Tensor lines_of(const CallOf<ops::GroupedMatmul>& call, int64_t first, int64_t count,
                int64_t length) {
  if (call.b.dtype != DType::I32)
    return aten::widened(in_stack(call.b, 0, first + count, length).row_block(first, count),
                         call.scratch.b);
  const int64_t skipped = first * length % GroupedBlock::kAlignment;
  const Tensor values = decoded(call.b, call.attrs.layout, first * length - skipped,
                                skipped + count * length, call.scratch.decoded)
                            .slice(0, skipped)
                            .view({count, length});
  return values.copy_(tensor(call.scratch.b.matrix(count, length, call.a.dtype)).copy_(values));
}

void grouped_matmul(const CallOf<ops::GroupedMatmul>& call) {
  const GroupedAttrs& attrs = call.attrs;
  const RoutedRows a = RoutedRows::of(call.a, call.tokens, attrs.slots);
  const Matrix out = routed(call.out, attrs.slots);
  const int64_t lines = attrs.transpose_b ? out.cols : a.values.cols;
  const int64_t length = attrs.transpose_b ? a.values.cols : out.cols;
  const int64_t most = call.scratch.b.floats / length;
  for_blocks(call, [&](int64_t e, int64_t first, int64_t rows) {
    const Tensor x = widened(a, first, rows, call.scratch.a, call.scratch.picked);
    const Tensor sums = tensor(call.scratch.out.matrix(rows, out.cols));
    call.addend ? sums.copy_(tensor(routed(call.addend, attrs.slots).row_block(first, rows)))
                : sums.zero_();
    for (int64_t line = 0; line < lines; line += most) {
      const int64_t count = std::min(most, lines - line);
      const Tensor b = lines_of(call, e * lines + line, count, length);
      attrs.transpose_b ? sums.narrow(1, line, count).addmm_(x, b.t(), 1, attrs.alpha)
                        : sums.addmm_(x.narrow(1, line, count), b, 1, attrs.alpha);
    }
    tensor(out.row_block(first, rows)).copy_(sums);
  });
}

void grouped_gradient(const CallOf<ops::GroupedGradient>& call) {
  const RoutedRows a = RoutedRows::of(call.a, call.a_tokens, call.attrs.slots);
  const RoutedRows b = RoutedRows::of(call.b, call.b_tokens, call.attrs.slots);
  for_blocks(call, [&](int64_t e, int64_t first, int64_t rows) {
    const Tensor left = widened(a, first, rows, call.scratch.a, call.scratch.picked);
    const Tensor right = widened(b, first, rows, call.scratch.b, call.scratch.picked);
    tensor(in_stack(call.total, e, a.values.cols, b.values.cols))
        .addmm_(left.t(), right, 1, call.attrs.alpha);
  });
}

/// A block of routed rows, from which it makes fp32 copies.
struct Units {
  const ExpertActivationAttrs& attrs;
  Matrix gate_up;

  [[nodiscard]] bool clamped() const { return attrs.limit > 0; }
  /// The gates, or the ups, where they lie.
  [[nodiscard]] Tensor half(int64_t which) const {
    const Tensor both = tensor(gate_up);
    return clamped() ? both.unflatten(1, {-1, 2}).select(2, which)
                     : both.unflatten(1, {2, -1}).select(1, which);
  }
  [[nodiscard]] Tensor raw(int64_t which, const Scratch& part) const {
    return tensor(part.matrix(gate_up.rows, gate_up.cols / 2)).copy_(half(which));
  }
  [[nodiscard]] Tensor x(const Scratch& part) const {
    return clamped() ? raw(0, part).clamp_max_(attrs.limit) : raw(0, part);
  }
  [[nodiscard]] Tensor up(const Scratch& part) const {
    return clamped() ? raw(1, part).clamp_(-attrs.limit, attrs.limit).add_(1) : raw(1, part);
  }
  [[nodiscard]] Tensor gate(const Scratch& part, const Tensor& of) const {
    return clamped() ? x(part).mul_(attrs.alpha).sigmoid_() : gate_of(attrs.function, x(part), of);
  }
};

/// The routed rows that there are.
Matrix present(const auto& call, const Matrix& operand) {
  const int64_t rows = tensor(call.offsets)[0][-1].template item<int64_t>();
  return routed(operand, call.sorted.cols).row_block(0, rows);
}

void expert_activation(const CallOf<ops::ExpertActivation>& call) {
  const int64_t slots = call.sorted.cols;
  const Matrix out = present(call, call.out);
  for_row_blocks(call.scratch.first, out, [&](const auto& block) {
    const Units units{call.attrs, block(routed(call.gate_up, slots))};
    const Tensor x = units.x(call.scratch.second);
    const Tensor y = units.gate(call.scratch.first, x).mul_(x);
    y.mul_(units.up(call.scratch.second)).mul_(tensor(block(routed(call.sorted, slots))));
    tensor(block(out)).copy_(y);
  });
}

void expert_activation_backward(const CallOf<ops::ExpertActivationBackward>& call) {
  const ExpertActivationAttrs& attrs = call.attrs;
  const int64_t slots = call.sorted.cols;
  const Matrix dout = present(call, call.dout);
  const ops::Blocks<Scratch>& room = call.scratch;
  for_row_blocks(room.first, dout, [&](const auto& block) {
    const Units units{attrs, block(routed(call.gate_up, slots))};
    const Tensor x = units.x(room.second);
    const Tensor y = units.gate(room.first, x);
    const Tensor slope = slope_of(attrs.function, units.x(room.third), y);
    slope.mul_(units.clamped() ? attrs.alpha : 1).mul_(x).add_(y);
    y.mul_(x);
    const Tensor d = aten::widened(block(dout), room.fourth);
    const Tensor up = units.up(room.second);
    slope.mul_(d).mul_(up);
    y.mul_(d);
    tensor(block(routed(call.dsorted, slots))).copy_(up.mul_(y).sum(1, /*keepdim=*/true));
    if (units.clamped()) {
      slope.mul_(units.raw(0, room.second).le_(attrs.limit));
      y.mul_(units.raw(1, room.second).abs_().le_(attrs.limit));
    }
    const Tensor weights = tensor(block(routed(call.sorted, slots)));
    units.half(0).copy_(slope.mul_(weights));
    units.half(1).copy_(y.mul_(weights));
  });
}

}  // namespace

void add_expert_kernels(KernelSet& set) {
  set.add<ops::GroupedMatmul>(grouped_matmul);
  set.add<ops::GroupedGradient>(grouped_gradient);
  set.add<ops::ExpertActivation>(expert_activation);
  set.add<ops::ExpertActivationBackward>(expert_activation_backward);
}

}  // namespace trimtab::aten
