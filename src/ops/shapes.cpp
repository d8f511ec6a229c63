#include "ops/shapes.h"

#include <algorithm>
#include <bit>

#include "core/text.h"
#include "ops/table.h"
#include "trimtab/error.h"

namespace trimtab {

std::string shape_text(DType dtype, Extent rows, int64_t cols) {
  constexpr std::string_view kSymbols[] = {"", "tokens<=", "supervised<=", "rows<=", "share<="};
  return cat(name_of(dtype), "[", kSymbols[static_cast<std::size_t>(rows.symbol)], rows.capacity,
             ", ", cols, "]");
}

namespace shapes {
namespace {

constexpr Extent kOne{1};

void require(bool holds, std::string_view rule) {
  if (!holds) throw InvalidProgram(std::string(rule));
}

template <class T>
const T& attrs_of(const Op& op) {
  require(std::holds_alternative<T>(op.attrs), "the attributes are those of another op");
  return std::get<T>(op.attrs);
}

/// Checks an operand's dtype and shape, unless it is left out.
void expect(std::string_view name, const View& view, DType dtype, Extent rows, int64_t cols) {
  if (!view || (view.dtype == dtype && view.rows == rows && view.cols == cols)) return;
  throw InvalidProgram(cat(name, ": expected ", shape_text(dtype, rows, cols), ", got ",
                           shape_text(view.dtype, view.rows, view.cols)));
}

void expect_like(std::string_view name, const View& view, const View& model) {
  expect(name, view, model.dtype, model.rows, model.cols);
}

/// As `expect`, for an operand that may have any of the weight and activation dtypes.
void expect_real(std::string_view name, const View& view, Extent rows, int64_t cols) {
  expect(name, view, is_real(view.dtype) ? view.dtype : DType::F32, rows, cols);
}

void expect_real(std::string_view name, const View& view) {
  expect_real(name, view, view.rows, view.cols);
}

void indexed_rows(const Op& op) {
  attrs_of<TableAttrs>(op);
  const auto [table, index, rows] = operands_of<3>(op);
  expect_real("table", table);
  expect("index", index, DType::I32, rows.rows, 1);
  expect_real("rows", rows, rows.rows, table.cols);
}

void own_share(const View& part, const View& whole) {
  require(whole.rows == kOne && whole.parts == 1 && part.parts > 1 &&
              whole.cols % part.parts == 0 && part == whole.share(part.parts),
          "the part must be the rank's own share of the whole");
}

void token_share(const View& share, const View& whole) {
  require(whole.rows.symbol == Symbol::Tokens, "the whole must have a row for each token");
  expect_real("whole", whole);
  expect("share", share, whole.dtype, {share.rows.capacity, Symbol::TokenShare}, whole.cols);
  require(share.stride == share.cols && whole.stride == whole.cols, "both must be contiguous");
}

void normed_heads(const View& x, const View& weight, const View& rstd) {
  expect_real("x", x);
  expect("weight", weight, DType::F32, kOne, weight.cols);
  require(weight.cols > 0 && x.cols % weight.cols == 0, "x must hold whole heads");
  expect("rstd", rstd, DType::F32, x.rows, x.cols / weight.cols);
}

void head_inputs(const Op& op) {
  attrs_of<HeadAttrs>(op);
  const auto [x, weight, u, b, labels] = operands_of<5>(op);
  const Extent vocabulary{weight.rows.capacity};
  require(static_cast<bool>(u) == static_cast<bool>(b), "u and b come together");
  expect_real("x", x);
  expect_real("weight", weight, vocabulary, x.cols);
  expect("u", u, x.dtype, x.rows, u.cols);
  expect_real("b", b, vocabulary, u.cols);
  expect("labels", labels, DType::I32, x.rows, 1);
}

}  // namespace

void any(const Op& /*op*/) {}

void copy(const Op& op) {
  const auto [in, out] = operands_of<2>(op);
  expect_like("out", out, in);
  require(in.stride == in.cols && out.stride == out.cols, "in and out must be contiguous");
}

void all_gather(const Op& op) { own_share(op.operands[0], op.operands[1]); }

void reduce_scatter(const Op& op) {
  own_share(op.operands[1], op.operands[0]);
  expect("whole", op.operands[0], DType::F32, kOne, op.operands[0].cols);
}

void gather_tokens(const Op& op) { token_share(op.operands[0], op.operands[1]); }

void scatter_tokens(const Op& op) { token_share(op.operands[1], op.operands[0]); }

void all_reduce(const Op& op) {
  attrs_of<ReduceAttrs>(op);
  const View& sum = op.operands[0];
  if (sum.dtype != DType::F64) expect_real("sum", sum);
  require(sum.stride == sum.cols, "the sum must be contiguous");
}

void feed(const Op& op) {
  const Input input = attrs_of<FeedAttrs>(op).input;
  const View& out = op.operands[0];
  const bool keys = input == Input::Keys || input == Input::SupervisedKeys;
  Symbol symbol = input >= Input::SupervisedIndex ? Symbol::Supervised : Symbol::Tokens;
  if (input == Input::RowEnds) symbol = Symbol::Rows;
  expect("out", out, DType::I32, {out.rows.capacity, symbol}, keys ? 2 : 1);
  require(out.stride == out.cols, "out must be contiguous");
}

void fetch(const Op& op) {
  attrs_of<FetchAttrs>(op);
  expect("value", op.operands[0], DType::F64, kOne, 1);
}

void transfer(const Op& op) {
  attrs_of<TransferAttrs>(op);
  const View& flat = op.operands[0];
  if (flat.dtype != DType::I32) expect_real("parameters", flat, kOne, flat.cols);
}

void convert(const Op& op) {
  const auto [in, out] = operands_of<2>(op);
  expect_real("in", in);
  expect_real("out", out, in.rows, in.cols);
}

void dequantize(const Op& op) {
  const auto& layout = attrs_of<Nf4Layout>(op);
  const auto [packed, out] = operands_of<2>(op);
  const auto power_of_two = [](int64_t size) {
    return size > 0 && std::has_single_bit(static_cast<std::uint64_t>(size));
  };
  require(power_of_two(layout.block) &&
              (layout.nested_block == 0 ||
               (power_of_two(layout.nested_block) && layout.nested_block >= layout.block)),
          "blocks must be powers of two, and a nested block must hold whole ones");
  expect("packed", packed, DType::I32, kOne, layout.words());
  expect_real("out", out);
  require(out.rows.fixed() && out.stride == out.cols && out.span() == layout.elements,
          "out must hold the packed elements, without gaps");
}

void add(const Op& op) {
  const auto [in, total] = operands_of<2>(op);
  expect("in", in, DType::F32, kOne, in.cols);
  expect_like("total", total, in);
}

void gather_rows(const Op& op) {
  indexed_rows(op);
  expect_like("addend", op.operands[3], op.operands[2]);
}

void scatter_add_rows(const Op& op) { indexed_rows(op); }

void matmul(const Op& op) {
  const auto& attrs = attrs_of<MatmulAttrs>(op);
  const auto [a, b, bias, addend, out] = operands_of<5>(op);
  const Extent m = attrs.transpose_a ? Extent{a.cols} : a.rows;
  const Extent k = attrs.transpose_a ? a.rows : Extent{a.cols};
  expect_real("a", a);
  expect_real("out", out, m, out.cols);
  if (attrs.transpose_b) {
    require(k.fixed(), "a transposed b needs a fixed inner size");
    expect_real("b", b, {out.cols}, k.capacity);
  } else {
    expect_real("b", b, k, out.cols);
  }
  expect("bias", bias, DType::F32, kOne, out.cols);
  expect_like("addend", addend, out);
}

void column_sum(const Op& op) {
  const auto [in, total] = operands_of<2>(op);
  expect_real("in", in);
  expect("total", total, DType::F32, kOne, in.cols);
}

void dropout(const Op& op) {
  const float probability = attrs_of<DropoutAttrs>(op).probability;
  const auto [in, keys, addend, out] = operands_of<4>(op);
  require(probability >= 0 && probability < 1, "the probability must be in [0, 1)");
  expect_real("in", in);
  expect("keys", keys, DType::I32, in.rows, 2);
  expect_like("addend", addend, in);
  expect_like("out", out, in);
}

void split_keys(const Op& op) {
  attrs_of<DropoutAttrs>(op);
  const auto [keys, out] = operands_of<2>(op);
  expect("keys", keys, DType::I32, out.rows, 2);
  expect("out", out, DType::I32, out.rows, out.cols);
}

void residual(const Op& op) {
  const auto [x, bias, addend] = operands_of<3>(op);
  expect_real("x", x);
  expect("bias", bias, DType::F32, kOne, x.cols);
  expect_like("addend", addend, x);
}

void residual_norm(const Op& op) {
  residual(op);
  const auto [x, bias, addend, weight, y, rstd] = operands_of<6>(op);
  rms_norm({OpKind::RmsNorm, {x, weight, y, rstd}, op.attrs});
}

void rms_norm(const Op& op) {
  attrs_of<NormAttrs>(op);
  const auto [x, weight, y, rstd] = operands_of<4>(op);
  expect_real("x", x);
  expect("weight", weight, DType::F32, kOne, x.cols);
  expect_like("y", y, x);
  expect("rstd", rstd, DType::F32, x.rows, 1);
}

void rms_norm_backward(const Op& op) {
  const auto [dy, x, weight, rstd, addend, dx, dweight] = operands_of<7>(op);
  expect_real("x", x);
  expect_like("dy", dy, x);
  expect("weight", weight, DType::F32, kOne, x.cols);
  expect("rstd", rstd, DType::F32, x.rows, 1);
  expect_like("addend", addend, x);
  expect_like("dx", dx, x);
  expect_like("dweight", dweight, weight);
}

void head_norm(const Op& op) {
  attrs_of<NormAttrs>(op);
  const auto [x, weight, y, rstd] = operands_of<4>(op);
  normed_heads(x, weight, rstd);
  expect_like("y", y, x);
}

void head_norm_backward(const Op& op) {
  const auto [dy, x, weight, rstd, dx, dweight] = operands_of<6>(op);
  normed_heads(x, weight, rstd);
  expect_like("dy", dy, x);
  expect_like("dx", dx, x);
  expect_like("dweight", dweight, weight);
}

void layer_norm(const Op& op) {
  rms_norm(op);
  expect_like("bias", op.operands[4], op.operands[1]);
}

void transpose_heads(const Op& op) {
  const auto [outer, head_dim] = attrs_of<TransposeHeadsAttrs>(op);
  const auto [in, out] = operands_of<2>(op);
  expect_real("in", in);
  expect_like("out", out, in);
  require(outer > 0 && head_dim > 0 && in.cols % (outer * head_dim) == 0,
          "in must hold whole groups of heads");
}

void rope_table(const Op& op) {
  const auto [positions, table] = operands_of<2>(op);
  expect("positions", positions, DType::I32, table.rows, 1);
  expect("table", table, DType::F32, table.rows,
         2 * std::ssize(attrs_of<RopeTableAttrs>(op).frequencies));
}

void rope(const Op& op) {
  const auto [x, table] = operands_of<2>(op);
  const int64_t head_dim = std::max(attrs_of<RopeAttrs>(op).head_dim, table.cols);
  expect_real("x", x);
  expect("table", table, DType::F32, x.rows, table.cols);
  require(table.cols > 0 && table.cols % 2 == 0 && x.cols % head_dim == 0,
          "x must hold whole heads, of at least the table's even width");
}

void attention(const Op& op) {
  const auto& attrs = attrs_of<AttentionAttrs>(op);
  const auto [q, k, v, row_ends, out, logsumexp] = operands_of<6>(op);
  require(attrs.head_dim > 0 && k.cols > 0 && k.cols % attrs.head_dim == 0 && q.cols % k.cols == 0,
          "q and k must hold whole heads, and k's must divide q's");
  require(attrs.longest_row > 0 && attrs.longest_row <= q.rows.capacity,
          "the longest row must fit the token capacity");
  expect_real("q", q);
  expect("k", k, q.dtype, q.rows, k.cols);
  expect_like("v", v, k);
  expect("row_ends", row_ends, DType::I32, {row_ends.rows.capacity, Symbol::Rows}, 1);
  expect_like("out", out, q);
  expect("logsumexp", logsumexp, DType::F32, q.rows, q.cols / attrs.head_dim);
  const View& head_keys = op.operands.back();
  require(attrs.dropout >= 0 && attrs.dropout < 1, "the probability must be in [0, 1)");
  require(static_cast<bool>(head_keys) == (attrs.dropout > 0),
          "dropout and head_keys come together");
  expect("head_keys", head_keys, DType::I32, q.rows, 2 * logsumexp.cols);
}

void attention_backward(const Op& op) {
  attention(op);
  const auto [q, k, v, row_ends, out, logsumexp, dout, dq, dk, dv] = operands_of<10>(op);
  expect_like("dout", dout, out);
  expect_like("dq", dq, q);
  expect_like("dk", dk, k);
  expect_like("dv", dv, v);
}

void swiglu(const Op& op) {
  const auto [gate_up, out] = operands_of<2>(op);
  expect_real("out", out);
  expect("gate_up", gate_up, out.dtype, out.rows, 2 * out.cols);
}

void gelu(const Op& op) {
  attrs_of<GeluAttrs>(op);
  expect_real("in", op.operands[0]);
  expect_like("out", op.operands[1], op.operands[0]);
}

void head_loss(const Op& op) {
  head_inputs(op);
  const auto [x, weight, u, b, labels, per_token, dx, dweight, du, db] = operands_of<10>(op);
  const bool sliced = op.kind == OpKind::HeadBackward;
  require(u || (!du && !db), "du and db come only with u and b");
  expect(sliced ? "logsumexp" : "losses", per_token, DType::F32, x.rows, 1);
  expect("dx", dx, sliced ? DType::F32 : x.dtype, x.rows, x.cols);
  expect("dweight", dweight, DType::F32, weight.rows, x.cols);
  expect("du", du, sliced ? DType::F32 : x.dtype, x.rows, u.cols);
  expect("db", db, DType::F32, weight.rows, u.cols);
}

void head_statistics(const Op& op) {
  head_inputs(op);
  expect("statistics", op.operands[5], DType::F32, op.operands[0].rows, 2);
}

void head_combine(const Op& op) {
  const auto [statistics, logsumexp, losses] = operands_of<3>(op);
  expect("statistics", statistics, DType::F32, statistics.rows, round_up(statistics.cols, 2));
  expect("logsumexp", logsumexp, DType::F32, statistics.rows, 1);
  expect_like("losses", losses, logsumexp);
}

void sum(const Op& op) {
  attrs_of<SumAttrs>(op);
  const auto [in, total] = operands_of<2>(op);
  expect("in", in, DType::F32, in.rows, in.cols);
  require(in.stride == in.cols, "in must be contiguous");
  expect("total", total, DType::F64, kOne, 1);
}

void adamw(const Op& op) {
  attrs_of<AdamSettings>(op);
  const auto [weight, gradient, mean, variance, copy] = operands_of<5>(op);
  expect("weight", weight, DType::F32, kOne, weight.cols);
  expect_like("gradient", gradient, weight);
  expect_like("mean", mean, weight);
  expect_like("variance", variance, weight);
  expect_real("copy", copy, kOne, weight.cols);
}

}  // namespace shapes
}  // namespace trimtab
