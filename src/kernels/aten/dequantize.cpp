// NF4 weights to real numbers, a piece at a time. The format is in ops/packed.h.

#include "kernels/aten/dequantize.h"

#include <ATen/ops/index_select.h>

namespace trimtab::aten {
namespace {

/// Multiplies each group of items by its factor. Pieces and groups are powers of two, so a piece
/// starts with a group or lies inside one.
void scale_groups(const at::Tensor& items, const at::Tensor& factors, int64_t group) {
  const int64_t whole = items.size(0) / group;
  items.narrow(0, 0, whole * group)
      .view({whole, group})
      .mul_(factors.narrow(0, 0, whole).unsqueeze(1));
  if (items.size(0) % group != 0) items.slice(0, whole * group).mul_(factors.narrow(0, whole, 1));
}

/// Some neighbouring elements of a packed matrix.
struct Piece {
  const Matrix& packed;
  const ops::Dequantize::Parts<Scratch>& scratch;
  const PackedLayout& layout;
  int64_t first;
  int64_t count;

  /// The packed buffer, from a word on.
  [[nodiscard]] at::Tensor from(int64_t word, at::ScalarType type) const {
    return tensor(packed).squeeze(0).slice(0, word).view(type);
  }
  [[nodiscard]] static at::Tensor room(const Scratch& part, int64_t size, DType dtype) {
    return tensor(part.matrix(1, size, dtype)).squeeze(0);
  }
  [[nodiscard]] at::Tensor look_up(int64_t table, const at::Tensor& index,
                                   const Scratch& part) const {
    at::Tensor found = room(part, index.size(0), DType::F32);
    return at::index_select_out(found, from(table, at::kFloat), 0, index);
  }

  [[nodiscard]] at::Tensor levels() const {
    if (layout.byte_codes()) {
      const at::Tensor stored = from(PackedLayout::kCodes, at::kByte).narrow(0, first, count);
      return look_up(PackedLayout::kByteLevels,
                     room(scratch.codes, count, DType::I32).copy_(stored), scratch.block);
    }
    const int64_t bytes = ceil_div(count, 2);
    const at::Tensor codes = room(scratch.codes, 2 * bytes, DType::I32);
    codes.view({bytes, 2})
        .copy_(from(PackedLayout::kCodes, at::kByte).narrow(0, first / 2, bytes).unsqueeze(1))
        .select(1, 0)
        .bitwise_right_shift_(4);
    return look_up(PackedLayout::kLevels, codes.bitwise_and_(15).narrow(0, 0, count),
                   scratch.block);
  }

  /// One for each block.
  [[nodiscard]] at::Tensor scales() const {
    const int64_t blocks = ceil_div(count, layout.block);
    const bool nested = layout.nested_block > 0;
    at::Tensor stored = from(layout.scales(), nested ? at::kByte : at::kFloat)
                            .narrow(0, first / layout.block, blocks);
    if (!nested) return stored;
    const at::Tensor found =
        look_up(PackedLayout::kByteLevels, room(scratch.codes, blocks, DType::I32).copy_(stored),
                scratch.scales);
    scale_groups(found, from(layout.nested_scales() + first / layout.nested_block, at::kFloat),
                 layout.nested_block / layout.block);
    return found.add_(from(PackedLayout::kOffset, at::kFloat).narrow(0, 0, 1));
  }
};

void dequantize(const CallOf<ops::Dequantize>& call) {
  const auto& layout = call.attrs;
  const int64_t most = call.scratch.codes.floats;
  for (int64_t first = 0; first < layout.elements; first += most) {
    const int64_t count = std::min(most, layout.elements - first);
    tensor(call.out.block(0, 1, first, count))
        .copy_(decoded(call.packed, layout, first, count, call.scratch));
  }
}

}  // namespace

at::Tensor decoded(const Matrix& packed, const PackedLayout& layout, int64_t first, int64_t count,
                   const ops::Dequantize::Parts<Scratch>& scratch) {
  const Piece piece{packed, scratch, layout, first, count};
  at::Tensor values = piece.levels();
  scale_groups(values, piece.scales(), layout.block);
  return values;
}

void add_dequantize_kernel(KernelSet& set) { set.add<ops::Dequantize>(dequantize); }

}  // namespace trimtab::aten
