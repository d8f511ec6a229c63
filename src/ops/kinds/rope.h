#pragma once

#include "ops/definition.h"

namespace trimtab {

struct RopeTableAttrs {
  std::vector<float> frequencies;  ///< The angle per position of each pair of channels that turns.
  float scale = 1;
  int64_t context = 0;  ///< The tokens that the next two count in.
  /// If there are any, they are those of a row that is longer than the context.
  std::vector<float> long_frequencies = {};
  /// Multiplies the scale by 1 + growth ln(1 + the whole contexts before the position).
  float growth = 0;

  bool operator==(const RopeTableAttrs&) const = default;
};

struct RopeAttrs {
  bool inverse = false;
  int64_t head_dim = 0;  ///< 0 for the table's width. Channels beyond that width stay as they are.
};

namespace ops {

/// table[i] = scale times the cosines, then the sines, of positions[i] times each frequency
struct RopeTable : Definition {
  static constexpr std::string_view kName = "rope_table";
  using Attrs = RopeTableAttrs;
  template <class T>
  struct Operands {
    T positions = operand<T>("positions", Read);
    T table = operand<T>("table", Write);
    T lengths = operand<T>("lengths", Read, kOptional);  ///< Of each token's row.
  };

  static void check(const auto& op) {
    expect("positions", op.positions, DType::I32, op.table.rows, 1);
    expect("table", op.table, DType::F32, op.table.rows, 2 * std::ssize(op.attrs.frequencies));
    const std::size_t of_long = op.attrs.long_frequencies.size();
    require(of_long == 0 || of_long == op.attrs.frequencies.size(),
            "a long row needs as many frequencies", {{"long_frequencies", of_long}});
    expect_like("lengths", op.lengths, op.positions);
    require(static_cast<bool>(op.lengths) == (of_long > 0),
            "long frequencies and lengths come together", {{"long_frequencies", of_long}});
    require(op.attrs.context > 0 || (of_long == 0 && op.attrs.growth == 0),
            "long frequencies and growth need a context", {{"context", op.attrs.context}});
  }
  /// A few numbers for each token.
  static int64_t library_bytes(const auto& op, const Target& target) {
    const bool needs = is_aten(target) && op.attrs.context > 0;
    return needs ? 6 * tensor_bytes(4 * op.table.rows.capacity, target.device) : 0;
  }
};

/// Rotates channel i of each head with that half the table's width further on. The inverse is the
/// backward.
struct Rope : Definition {
  static constexpr std::string_view kName = "rope";
  using Attrs = RopeAttrs;
  template <class T>
  struct Operands {
    T x = operand<T>("x", Update);
    T table = operand<T>("table", Read);
  };
  template <class T>
  using Parts = Blocks<T>;

  static void check(const auto& op) {
    const int64_t width = op.table.cols;
    const int64_t head_dim = std::max(op.attrs.head_dim, width);
    expect_real("x", op.x);
    expect("table", op.table, DType::F32, op.x.rows, width);
    require(width > 0 && width % 2 == 0 && op.x.cols % head_dim == 0,
            "x must hold whole heads, of at least the table's even width",
            {{"x.cols", op.x.cols}, {"head_dim", head_dim}, {"table.cols", width}});
  }
  static Parts<int64_t> scratch(const auto& op, const Target& target) {
    return row_blocks(2, op.x, target);
  }
  static AtenPasses aten_passes(const auto& op) { return {5, op.x}; }
};

}  // namespace ops
}  // namespace trimtab
