#pragma once

#include <bit>

#include "ops/definition.h"
#include "ops/packed.h"

namespace trimtab::ops {

inline void expect_packed(const View& packed, const PackedLayout& layout) {
  const auto power_of_two = [](int64_t size) {
    return size > 0 && std::has_single_bit(static_cast<std::uint64_t>(size));
  };
  require(power_of_two(layout.block) &&
              (layout.nested_block == 0 ||
               (power_of_two(layout.nested_block) && layout.nested_block >= layout.block)),
          "blocks must be powers of two, and a nested block must hold whole ones",
          {{"block", layout.block}, {"nested_block", layout.nested_block}});
  require(!layout.byte_codes() || layout.nested_block == 0, "byte codes are not nested");
  expect("packed", packed, DType::I32, kOneRow, layout.words());
}

struct Dequantize : Definition {
  static constexpr std::string_view kName = "dequantize";
  using Attrs = PackedLayout;
  template <class T>
  struct Operands {
    T packed = operand<T>("packed", Read);
    T out = operand<T>("out", Write);
  };
  template <class T>
  struct Parts {
    T codes = part<T>("codes");
    T block = part<T>("block");
    T scales = part<T>("scales");
  };

  static void check(const auto& op) {
    const PackedLayout& layout = op.attrs;
    expect_packed(op.packed, layout);
    expect_real("out", op.out, {op.out.rows.capacity}, op.out.cols);
    expect_contiguous("out", op.out);
    require(op.out.span() == layout.elements, "out must hold the packed elements",
            {{"out.span", op.out.span()}, {"elements", layout.elements}});
  }

  static Parts<int64_t> scratch(const auto& op, const Target& target) {
    if (!is_aten(target)) return {};
    const PackedLayout& layout = op.attrs;
    const int64_t piece = std::min(round_up(layout.elements, 2), block_elements(target.device));
    return {.codes = piece,
            .block = piece,
            .scales = layout.nested_block > 0 ? ceil_div(piece, layout.block) : 0};
  }

  static AtenPasses aten_passes(const auto& op) { return {5, op.out}; }
};

}  // namespace trimtab::ops
