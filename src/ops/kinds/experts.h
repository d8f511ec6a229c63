#pragma once

// The work of a rank's experts. It is on routed rows: one for each token and each of those experts
// that the token goes to, sorted by expert. `offsets` has the row at which each expert's start, and
// the end of the last's. Only the device reads it.
//
// A buffer of them is viewed as [tokens, slots times width], for the most slots that a token can
// take, and kernels see it as [tokens times slots, width]. Rows beyond the last offset hold
// nothing.

#include "ops/kinds/activation.h"
#include "ops/kinds/dequantize.h"
#include "ops/kinds/matmul.h"

namespace trimtab {

struct DispatchAttrs {
  int64_t first_expert = 0;  ///< The rank's, among the columns of the weights.
};

struct GroupedAttrs {
  int64_t slots;
  int64_t first;  ///< Of the rank's experts, whose matrices the op has one after another.
  int64_t experts;
  bool transpose_b = false;
  float alpha = 1;
  double usual_slots = 0;    ///< That a token takes of these experts, if all have the same load.
  PackedLayout layout = {};  ///< If b is packed. It counts as rounded to a's dtype.
};

struct ExpertActivationAttrs {
  Activation function = Activation::Silu;
  /// If positive, gates and ups alternate, a gate is at most the limit and an up within it, and the
  /// result is gate sigmoid(alpha gate) (up + 1).
  float limit = 0;
  float alpha = 1;
};

namespace ops {

inline void expect_offsets(const View& offsets, int64_t experts) {
  expect("offsets", offsets, DType::I32, kOneRow, std::max(offsets.cols, experts + 1));
}

/// Returns the width of a routed row.
inline int64_t expect_routed(std::string_view name, const View& view, Extent tokens,
                             int64_t slots) {
  require(slots > 0, "a token needs a slot", {{"slots", slots}});
  expect_real(name, view, tokens, round_up(view.cols, slots));
  expect_contiguous(name, view);
  return view.cols / slots;
}

/// The same for an operand that is routed, or else has the rows of the tokens, if those are given.
inline int64_t expect_rows(std::string_view name, const View& view, const View& tokens, Extent rows,
                           int64_t slots) {
  if (!tokens) return expect_routed(name, view, rows, slots);
  expect_real(name, view, rows, view.cols);
  expect("tokens", tokens, DType::I32, rows, slots);
  expect_contiguous("tokens", tokens);
  return view.cols;
}

/// Sorts by expert the weights that are not 0, of the rank's experts, and at most `slots` a token.
/// Each routed row gets its token and its weight, and any others get zeros. `places` has the routed
/// row of each weight, or -1.
struct Dispatch : Definition {
  static constexpr std::string_view kName = "dispatch";
  using Attrs = DispatchAttrs;
  template <class T>
  struct Operands {
    T weights = operand<T>("weights", Read);
    T offsets = operand<T>("offsets", Write);
    T tokens = operand<T>("tokens", Write);
    T sorted = operand<T>("sorted", Write);
    T places = operand<T>("places", Write);
  };
  template <class T>
  struct Parts {
    T counts = part<T>("counts");
    T taken = part<T>("taken");
  };

  static void check(const auto& op) {
    const Extent rows = op.weights.rows;
    require(op.offsets.cols > 1 && op.attrs.first_expert + op.offsets.cols <= op.weights.cols + 1,
            "the rank's experts must be among the weights' columns",
            {{"offsets.cols", op.offsets.cols}, {"weights.cols", op.weights.cols}});
    expect("weights", op.weights, DType::F32, rows, op.weights.cols);
    expect_offsets(op.offsets, 1);
    expect("tokens", op.tokens, DType::I32, rows, op.tokens.cols);
    expect("sorted", op.sorted, DType::F32, rows, op.tokens.cols);
    expect("places", op.places, DType::I32, rows, op.weights.cols);
    expect_contiguous("tokens", op.tokens);
    expect_contiguous("sorted", op.sorted);
  }
  static Parts<int64_t> scratch(const auto& op, const Target& target) {
    const int64_t pairs = is_aten(target) ? op.weights.rows.capacity * (op.offsets.cols - 1) : 0;
    return {pairs, pairs};
  }
  static int64_t library_bytes(const auto& op, const Target& target) {
    if (!is_aten(target)) return 0;
    const int64_t routed = op.tokens.rows.capacity * op.tokens.cols;
    return 5 * tensor_bytes(4 * routed, target.device);
  }
  /// Its cut is among all ranks that divide the experts.
  static Axis axis(const auto& /*op*/) { return Axis::Expert; }
  static void take_cut(auto& /*operands*/, Attrs& attrs, Cut cut) {
    attrs.first_expert += cut.first;
  }
};

/// The way back: each token gets the sum of its routed rows, and with `sorted` each weight's place
/// gets its row's number, or 0.
struct Combine : Definition {
  static constexpr std::string_view kName = "combine";
  template <class T>
  struct Operands {
    T rows = operand<T>("rows", Read);
    T places = operand<T>("places", Read);
    T sorted = operand<T>("sorted", Read, kOptional);
    T out = operand<T>("out", Write);
    T unsorted = operand<T>("unsorted", Write, kOptional);
  };
  template <class T>
  using Parts = Blocks<T>;

  static void check(const auto& op) {
    const int64_t slots = op.rows.cols / op.out.cols;
    expect("out", op.out, op.rows.dtype, op.out.rows,
           expect_routed("rows", op.rows, op.out.rows, slots));
    expect("places", op.places, DType::I32, op.out.rows, std::max(op.places.cols, slots));
    require(op.sorted || !op.unsorted, "unsorted comes only with sorted");
    expect("sorted", op.sorted, DType::F32, op.out.rows, slots);
    expect_contiguous("sorted", op.sorted);
    expect("unsorted", op.unsorted, DType::F32, op.out.rows, op.places.cols);
  }
  static Parts<int64_t> scratch(const auto& op, const Target& target) {
    return row_blocks(3, op.out, target);
  }
  static int64_t library_bytes(const auto& op, const Target& target) {
    if (!is_aten(target)) return 0;
    return 4 * tensor_bytes(8 * block_rows(op.out, target.device) * op.places.cols, target.device);
  }
  static AtenPasses aten_passes(const auto& op) { return {4, op.rows}; }
};

/// The scratch of the grouped products.
template <class T>
struct GroupedParts {
  GemmTiles<T> tiles = {};
  T a = part<T>("a_rows");
  T b = part<T>("b_rows");
  T out = part<T>("out_rows");
  T picked = part<T>("picked");
  Dequantize::Parts<T> decoded = {};
};

/// The aten set multiplies so many rows, by so many lines of an expert's matrix.
struct GroupedBlock {
  static constexpr int64_t kRows = 256;
  static constexpr int64_t kAlignment = 16384;  ///< Of a run of packed elements that it decodes.

  static int64_t lines(int64_t all, int64_t length, Device device) {
    return std::clamp<int64_t>(block_elements(device) / length, 1, all);
  }
};

/// Each routed row of some experts: out = alpha a b + addend, with its expert's b, which may be
/// transposed. With `tokens`, a has a row for each token. Other rows of `out` stay as they are.
struct GroupedMatmul : Definition {
  static constexpr std::string_view kName = "grouped_matmul";
  using Attrs = GroupedAttrs;
  template <class T>
  struct Operands {
    T a = operand<T>("a", Read);
    T tokens = operand<T>("tokens", Read, kOptional);
    T offsets = operand<T>("offsets", Read);
    T b = operand<T>("b", Read);
    T addend = operand<T>("addend", Addend, kOptional);
    T out = operand<T>("out", Write);
  };
  template <class T>
  using Parts = GroupedParts<T>;

  static int64_t depth(const auto& op) {
    return op.tokens ? op.a.cols : op.a.cols / op.attrs.slots;
  }
  static int64_t width(const auto& op) { return op.out.cols / op.attrs.slots; }

  static void check(const auto& op) {
    const GroupedAttrs& attrs = op.attrs;
    const int64_t elements = attrs.experts *
                             expect_rows("a", op.a, op.tokens, op.a.rows, attrs.slots) *
                             expect_routed("out", op.out, op.a.rows, attrs.slots);
    expect("out", op.out, op.a.dtype, op.a.rows, op.out.cols);
    expect_offsets(op.offsets, attrs.first + attrs.experts);
    const bool packed = op.b.dtype == DType::I32;
    packed ? expect_packed(op.b, attrs.layout)
           : expect_real("b", op.b, {op.b.rows.capacity}, op.b.cols);
    expect_contiguous("b", op.b);
    const int64_t given = packed ? attrs.layout.elements : op.b.span();
    require(given == elements, "b must hold a matrix for each expert",
            {{"b's elements", given}, {"expected", elements}});
    expect_like("addend", op.addend, op.out);
    expect_contiguous("addend", op.addend);
  }

  static Parts<int64_t> scratch(const auto& op, const Target& target) {
    const int64_t k = depth(op);
    const int64_t n = width(op);
    const bool packed = op.b.dtype == DType::I32;
    Parts<int64_t> parts;
    if (is_aten(target)) {
      const auto [all, length] = op.attrs.transpose_b ? std::pair(n, k) : std::pair(k, n);
      const int64_t block = GroupedBlock::lines(all, length, target.device) * length;
      const int64_t run = packed ? round_up(block + GroupedBlock::kAlignment, 2) : 0;
      parts.a = parts.picked = GroupedBlock::kRows * k;
      parts.b = block;
      parts.out = GroupedBlock::kRows * n;
      parts.decoded = {run, run, op.attrs.layout.nested_block > 0 ? run : 0};
      return parts;
    }
    const DType dtype = op.a.dtype;
    make_room(parts.tiles, {op.a.rows.capacity, n, k, dtype, packed ? dtype : op.b.dtype, dtype},
              target);
    // Gathered rows and decoded lines take turns in it.
    parts.picked =
        shares(target.threads, cpu_tile::kRows * std::min(std::max(k, n), cpu_tile::kDepth));
    return parts;
  }
  static double flops(const auto& op, const Batch& batch) {
    return 2 * batch.rows_of(op.a) * op.attrs.usual_slots *
           static_cast<double>(depth(op) * width(op));
  }
};

/// Adds alpha a' b over each expert's routed rows to its matrix in `total`. Either of the two may
/// have a row for each token.
struct GroupedGradient : Definition {
  static constexpr std::string_view kName = "grouped_gradient";
  using Attrs = GroupedAttrs;
  template <class T>
  struct Operands {
    T a = operand<T>("a", Read);
    T a_tokens = operand<T>("a_tokens", Read, kOptional);
    T b = operand<T>("b", Read);
    T b_tokens = operand<T>("b_tokens", Read, kOptional);
    T offsets = operand<T>("offsets", Read);
    T total = operand<T>("total", Update);
  };
  template <class T>
  using Parts = GroupedParts<T>;

  static int64_t height(const auto& op) { return op.a.cols / (op.a_tokens ? 1 : op.attrs.slots); }
  static int64_t width(const auto& op) { return op.b.cols / (op.b_tokens ? 1 : op.attrs.slots); }

  static void check(const auto& op) {
    const GroupedAttrs& attrs = op.attrs;
    const int64_t elements = attrs.experts *
                             expect_rows("a", op.a, op.a_tokens, op.a.rows, attrs.slots) *
                             expect_rows("b", op.b, op.b_tokens, op.a.rows, attrs.slots);
    expect("b", op.b, op.a.dtype, op.a.rows, op.b.cols);
    expect_offsets(op.offsets, attrs.first + attrs.experts);
    expect("total", op.total, DType::F32, {op.total.rows.capacity}, op.total.cols);
    expect_contiguous("total", op.total);
    require(op.total.span() == elements, "total must hold a matrix for each expert",
            {{"total.span", op.total.span()}, {"expected", elements}});
  }

  static Parts<int64_t> scratch(const auto& op, const Target& target) {
    constexpr int64_t kRows = GroupedBlock::kRows;
    const int64_t m = height(op);
    const int64_t n = width(op);
    Parts<int64_t> parts;
    if (is_aten(target)) {
      parts.a = kRows * m;
      parts.b = kRows * n;
      parts.picked = kRows * std::max(m, n);
      return parts;
    }
    const DType dtype = op.a.dtype;
    make_room(parts.tiles, {m, n, kRows, dtype, dtype, DType::F32, /*transpose_a=*/true}, target);
    const auto copies = [&](const View& tokens, int64_t cols) {
      return tokens ? shares(target.threads, kRows * cols * size_of(dtype) / 4) : 0;
    };
    parts.a = copies(op.a_tokens, m);
    parts.b = copies(op.b_tokens, n);
    return parts;
  }
  static double flops(const auto& op, const Batch& batch) {
    return 2 * batch.rows_of(op.a) * op.attrs.usual_slots *
           static_cast<double>(height(op) * width(op));
  }
};

/// out = function(gate) up, times the row's weight, where a row of gate_up is [gate, up].
struct ExpertActivation : Definition {
  static constexpr std::string_view kName = "expert_activation";
  using Attrs = ExpertActivationAttrs;
  template <class T>
  struct Operands {
    T gate_up = operand<T>("gate_up", Read);
    T sorted = operand<T>("sorted", Read);
    T offsets = operand<T>("offsets", Read);
    T out = operand<T>("out", Write);
  };
  template <class T>
  using Parts = Blocks<T>;

  static void expect_inputs(const auto& op, std::string_view name, const View& narrow) {
    const int64_t slots = op.sorted.cols;
    expect_routed(name, narrow, op.sorted.rows, slots);
    expect("gate_up", op.gate_up, narrow.dtype, narrow.rows, 2 * narrow.cols);
    expect_contiguous("gate_up", op.gate_up);
    expect("sorted", op.sorted, DType::F32, narrow.rows, slots);
    expect_contiguous("sorted", op.sorted);
    expect_offsets(op.offsets, 1);
  }
  static void check(const auto& op) { expect_inputs(op, "out", op.out); }
  static Parts<int64_t> blocks(int count, const auto& op, const Target& target) {
    View routed = op.sorted;
    routed.rows.capacity *= routed.cols;
    routed.cols = op.gate_up.cols / (2 * routed.cols);
    return row_blocks(count, routed, target);
  }
  static Parts<int64_t> scratch(const auto& op, const Target& target) {
    return blocks(2, op, target);
  }
  static AtenPasses aten_passes(const auto& op) { return {4, op.gate_up}; }
};

/// Replaces gate_up by its gradient.
struct ExpertActivationBackward : ExpertActivation {
  static constexpr std::string_view kName = "expert_activation_backward";
  template <class T>
  struct Operands {
    T gate_up = operand<T>("gate_up", Update);
    T sorted = operand<T>("sorted", Read);
    T offsets = operand<T>("offsets", Read);
    T dout = operand<T>("dout", Read);
    T dsorted = operand<T>("dsorted", Write);
  };

  static void check(const auto& op) {
    expect_inputs(op, "dout", op.dout);
    expect_like("dsorted", op.dsorted, op.sorted);
    expect_contiguous("dsorted", op.dsorted);
  }
  static Parts<int64_t> scratch(const auto& op, const Target& target) {
    return blocks(4, op, target);
  }
  static AtenPasses aten_passes(const auto& op) { return {9, op.gate_up}; }
};

/// Copies the rows that both have, and fills any others of `out` with zeros. Ranks with different
/// numbers of tokens can exchange them once they have as many rows as their capacity.
struct ResizeRows : Definition {
  static constexpr std::string_view kName = "resize_rows";
  template <class T>
  struct Operands {
    T in = operand<T>("in", Read);
    T out = operand<T>("out", Write);
  };

  static void check(const auto& op) {
    expect_real("in", op.in);
    expect("out", op.out, op.in.dtype, op.out.rows, op.in.cols);
  }
};

}  // namespace ops
}  // namespace trimtab
