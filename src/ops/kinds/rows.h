#pragma once

#include "ops/definition.h"

namespace trimtab {

struct TableAttrs {
  /// Of the table's first row. Indices outside the table are passed over.
  int64_t first_index = 0;
  int64_t skipped_index = -1;
};

namespace ops {

struct IndexedRows : Definition {
  using Attrs = TableAttrs;
  template <class T>
  using Parts = Blocks<T>;

  static void expect_indexed(const auto& op, std::string_view name, const View& rows) {
    expect_real("table", op.table);
    expect("index", op.index, DType::I32, rows.rows, 1);
    expect_real(name, rows, rows.rows, op.table.cols);
  }
  static void keep_touched(auto& op) { op.table.rows = op.index.rows; }
  static void take_cut(auto& operands, Attrs& attrs, Cut cut) {
    operands.table.rows = std::min(operands.table.rows, cut.count - attrs.first_index);
    attrs.first_index += cut.first;
  }
};

/// out[i] = table[index[i]] + addend[i]
struct GatherRows : IndexedRows {
  static constexpr std::string_view kName = "gather_rows";
  template <class T>
  struct Operands {
    T table = operand<T>("table", Read);
    T index = operand<T>("index", Read);
    T out = operand<T>("out", Write);
    T addend = operand<T>("addend", Addend, kOptional);
  };

  static void check(const auto& op) {
    expect_indexed(op, "out", op.out);
    expect_like("addend", op.addend, op.out);
  }
  static Parts<int64_t> scratch(const auto& op, const Target& target) {
    return row_blocks(2, op.out, target);
  }
  static AtenPasses aten_passes(const auto& op) { return {4, op.out}; }
};

/// table[index[i]] += in[i], except at the skipped index
struct ScatterAddRows : IndexedRows {
  static constexpr std::string_view kName = "scatter_add_rows";
  template <class T>
  struct Operands {
    T table = operand<T>("table", Update);
    T index = operand<T>("index", Read);
    T in = operand<T>("in", Read);
  };

  static void check(const auto& op) { expect_indexed(op, "in", op.in); }
  static Parts<int64_t> scratch(const auto& op, const Target& target) {
    return row_blocks(1, op.in, target);
  }
  static AtenPasses aten_passes(const auto& op) { return {4, op.in}; }
};

}  // namespace ops
}  // namespace trimtab
