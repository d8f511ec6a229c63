#include "ops/table.h"

#include "core/text.h"
#include "ops/shapes.h"
#include "trimtab/error.h"

namespace trimtab {
namespace {

constexpr bool kOptional = true;

std::vector<OpSpec> make_table() {
  using enum Access;
  using enum Runner;
  // clang-format off
  return {
      // Ends the life of a segment's buffer.
      {OpKind::Release, "release", Executor, {{"buffer", None}}, shapes::any},
      // Waits for the op with the same ticket.
      {OpKind::Await, "await", Executor, {}, shapes::any},

      {OpKind::Copy, "copy", Arenas, {{"in", Read}, {"out", Write}}, shapes::copy},

      // Along the data axis, and in place: the part is the rank's own share of the whole.
      {OpKind::AllGather, "all_gather", Ranks, {{"part", Read}, {"whole", Write}},
       shapes::all_gather},
      {OpKind::ReduceScatter, "reduce_scatter", Ranks, {{"whole", Read}, {"part", Write}},
       shapes::reduce_scatter},
      // Within a tensor group: the ranks' shares of the tokens in turn, and each one's of their sum.
      {OpKind::GatherTokens, "gather_tokens", Ranks, {{"share", Read}, {"whole", Write}},
       shapes::gather_tokens},
      {OpKind::ScatterTokens, "scatter_tokens", Ranks, {{"whole", Read}, {"share", Write}},
       shapes::scatter_tokens},
      {OpKind::AllReduce, "all_reduce", Ranks, {{"sum", Update}}, shapes::all_reduce},
      {OpKind::Barrier, "barrier", Ranks, {}, shapes::any},

      // Copies in one array of the micro-batch.
      {OpKind::Feed, "feed", Host, {{"out", Write}}, shapes::feed},
      // Hands one number to the training loop.
      {OpKind::Fetch, "fetch", Host, {{"value", Read}}, shapes::fetch},
      // Stream parameters from their source, or to a file, through a staging buffer.
      {OpKind::Load, "load", Host, {{"out", Write}}, shapes::transfer},
      {OpKind::Store, "store", Host, {{"in", Read}}, shapes::transfer},

      {OpKind::Zero, "zero", Kernel, {{"out", Write}}, shapes::any},
      {OpKind::Convert, "convert", Kernel, {{"in", Read}, {"out", Write}}, shapes::convert},
      // The format is in nf4.h.
      {OpKind::Dequantize, "dequantize", Kernel, {{"packed", Read}, {"out", Write}},
       shapes::dequantize},
      {OpKind::Add, "add", Kernel, {{"in", Read}, {"total", Update}}, shapes::add},
      // out[i] = table[index[i]] + addend[i]
      {OpKind::GatherRows, "gather_rows", Kernel,
       {{"table", Read}, {"index", Read}, {"out", Write}, {"addend", Addend, kOptional}},
       shapes::gather_rows},
      // table[index[i]] += in[i], except at the skipped index
      {OpKind::ScatterAddRows, "scatter_add_rows", Kernel,
       {{"table", Update}, {"index", Read}, {"in", Read}}, shapes::scatter_add_rows},
      // out = alpha a b + bias + addend, with a or b transposed on request
      {OpKind::Matmul, "matmul", Kernel,
       {{"a", Read}, {"b", Read}, {"bias", Read, kOptional}, {"addend", Addend, kOptional},
        {"out", Write}}, shapes::matmul},
      // total += the sum of the rows of in
      {OpKind::ColumnSum, "column_sum", Kernel, {{"in", Read}, {"total", Update}},
       shapes::column_sum},
      // out = mask in / (1 - probability) + addend; the mask is in core/random.h
      {OpKind::Dropout, "dropout", Kernel,
       {{"in", Read}, {"keys", Read}, {"addend", Addend, kOptional}, {"out", Write}},
       shapes::dropout},
      // out[i][j] = the random word of token i for channel j. Two make the key of a head.
      {OpKind::SplitKeys, "split_keys", Kernel, {{"keys", Read}, {"out", Write}},
       shapes::split_keys},
      // x += bias + addend
      {OpKind::Residual, "residual", Kernel,
       {{"x", Update}, {"bias", Read, kOptional}, {"addend", Read, kOptional}}, shapes::residual},
      // rstd = 1 / sqrt(mean(x^2) + epsilon); y = x rstd weight
      {OpKind::RmsNorm, "rms_norm", Kernel,
       {{"x", Read}, {"weight", Read}, {"y", Write}, {"rstd", Write}}, shapes::rms_norm},
      // The two above, in one pass.
      {OpKind::ResidualNorm, "residual_norm", Kernel,
       {{"x", Update}, {"bias", Read, kOptional}, {"addend", Read, kOptional}, {"weight", Read},
        {"y", Write}, {"rstd", Write}}, shapes::residual_norm},
      // The addend, the residual's gradient, is added to dx.
      {OpKind::RmsNormBackward, "rms_norm_backward", Kernel,
       {{"dy", Read}, {"x", Read}, {"weight", Read}, {"rstd", Read}, {"addend", Read, kOptional},
        {"dx", Write}, {"dweight", Update, kOptional}}, shapes::rms_norm_backward},
      // The same for each head of a token by itself. The weight is as wide as a head.
      {OpKind::HeadNorm, "head_norm", Kernel,
       {{"x", Read}, {"weight", Read}, {"y", Write}, {"rstd", Write}}, shapes::head_norm},
      {OpKind::HeadNormBackward, "head_norm_backward", Kernel,
       {{"dy", Read}, {"x", Read}, {"weight", Read}, {"rstd", Read}, {"dx", Write},
        {"dweight", Update, kOptional}}, shapes::head_norm_backward},
      // As rms_norm of x - mean(x), plus the bias. The bias's gradient is a column_sum of dy.
      {OpKind::LayerNorm, "layer_norm", Kernel,
       {{"x", Read}, {"weight", Read}, {"y", Write}, {"rstd", Write}, {"bias", Read}},
       shapes::layer_norm},
      {OpKind::LayerNormBackward, "layer_norm_backward", Kernel,
       {{"dy", Read}, {"x", Read}, {"weight", Read}, {"rstd", Read}, {"addend", Read, kOptional},
        {"dx", Write}, {"dweight", Update, kOptional}}, shapes::rms_norm_backward},
      // A token's channels [outer][inner][head_dim] become [inner][outer][head_dim].
      {OpKind::TransposeHeads, "transpose_heads", Kernel, {{"in", Read}, {"out", Write}},
       shapes::transpose_heads},
      // table[i] = scale times the cosines, then the sines, of positions[i] times each frequency
      {OpKind::RopeTable, "rope_table", Kernel, {{"positions", Read}, {"table", Write}},
       shapes::rope_table},
      // Rotates channel i of each head with that half the table's width further on. The inverse is
      // the backward.
      {OpKind::Rope, "rope", Kernel, {{"x", Update}, {"table", Read}}, shapes::rope},
      // Causal attention within each packed row. Heads share keys and values in groups. Dropout
      // masks a query's weights by its head's own of the head_keys, with the positions in the row
      // for channels.
      {OpKind::Attention, "attention", Kernel,
       {{"q", Read}, {"k", Read}, {"v", Read}, {"row_ends", Read}, {"out", Write},
        {"logsumexp", Write}, {"head_keys", Read, kOptional}}, shapes::attention},
      {OpKind::AttentionBackward, "attention_backward", Kernel,
       {{"q", Read}, {"k", Read}, {"v", Read}, {"row_ends", Read}, {"out", Read},
        {"logsumexp", Read}, {"dout", Read}, {"dq", Write}, {"dk", Write}, {"dv", Write},
        {"head_keys", Read, kOptional}}, shapes::attention_backward},
      // out = silu(gate) up, for gate_up = [gate, up]
      {OpKind::SwiGlu, "swiglu", Kernel, {{"gate_up", Read}, {"out", Write}}, shapes::swiglu},
      // Replaces gate_up by its gradient.
      {OpKind::SwiGluBackward, "swiglu_backward", Kernel, {{"gate_up", Update}, {"dout", Read}},
       shapes::swiglu},
      {OpKind::Gelu, "gelu", Kernel, {{"in", Read}, {"out", Write}}, shapes::gelu},
      // Replaces in by its gradient.
      {OpKind::GeluBackward, "gelu_backward", Kernel, {{"in", Update}, {"dout", Read}},
       shapes::gelu},
      // Cross-entropy of x weight' + lora_scale u b' for each row, a chunk of rows at a time, and
      // the gradients of the losses' sum times the step's loss scale.
      {OpKind::HeadLoss, "head_loss", Kernel,
       {{"x", Read}, {"weight", Read}, {"u", Read, kOptional}, {"b", Read, kOptional},
        {"labels", Read}, {"losses", Write}, {"dx", Write, kOptional},
        {"dweight", Update, kOptional}, {"du", Write, kOptional}, {"db", Update, kOptional}},
       shapes::head_loss},
      // The same for a head that is present a slice at a time. First, of each slice's logits: the
      // logarithm of their sum of exponentials, and the label's logit if it is among them, else 0.
      {OpKind::HeadStatistics, "head_statistics", Kernel,
       {{"x", Read}, {"weight", Read}, {"u", Read, kOptional}, {"b", Read, kOptional},
        {"labels", Read}, {"statistics", Write}}, shapes::head_statistics},
      // Joins those pairs, which lie side by side.
      {OpKind::HeadCombine, "head_combine", Kernel,
       {{"statistics", Read}, {"logsumexp", Write}, {"losses", Write}}, shapes::head_combine},
      // Computes a slice's logits again, and adds its share to each gradient, all in fp32.
      {OpKind::HeadBackward, "head_backward", Kernel,
       {{"x", Read}, {"weight", Read}, {"u", Read, kOptional}, {"b", Read, kOptional},
        {"labels", Read}, {"logsumexp", Read}, {"dx", Update, kOptional},
        {"dweight", Update, kOptional}, {"du", Update, kOptional}, {"db", Update, kOptional}},
       shapes::head_loss},
      // total += the sum of the elements, or of their squares
      {OpKind::Sum, "sum", Kernel, {{"in", Read}, {"total", Update}}, shapes::sum},
      // One update from the clipped gradient. The copy gets the new weights in its own dtype.
      {OpKind::AdamW, "adamw", Kernel,
       {{"weight", Update}, {"gradient", Read}, {"mean", Update}, {"variance", Update},
        {"copy", Write, kOptional}}, shapes::adamw},
  };
  // clang-format on
}

void check_aliasing(const Op& op, const OpSpec& spec) {
  for (std::size_t i = 0; i < op.operands.size(); ++i) {
    if (!op.operands[i] || !writes(spec.operands[i].access)) continue;
    for (std::size_t j = 0; j < op.operands.size(); ++j) {
      if (i == j || !op.operands[i].overlaps(op.operands[j])) continue;
      if (spec.operands[j].access == Access::Addend && op.operands[i] == op.operands[j]) continue;
      throw InvalidProgram(cat(spec.operands[i].name, " overlaps ", spec.operands[j].name));
    }
  }
}

}  // namespace

const OpSpec& spec_of(OpKind kind) {
  static const std::vector<OpSpec> table = make_table();
  return table.at(static_cast<std::size_t>(kind));
}

void check_signature(const Op& op) {
  const OpSpec& spec = spec_of(op.kind);
  if (op.operands.size() != spec.operands.size()) {
    throw InvalidProgram(
        cat("expected ", spec.operands.size(), " operands, got ", op.operands.size()));
  }
  for (std::size_t i = 0; i < op.operands.size(); ++i) {
    if (!op.operands[i] && !spec.operands[i].optional) {
      throw InvalidProgram(cat(spec.operands[i].name, " is missing"));
    }
  }
  spec.check_shapes(op);
  if (spec.runner != Runner::Ranks) check_aliasing(op, spec);
}

Axis axis_of(const Op& op) {
  if (op.kind == OpKind::AllReduce) return std::get<ReduceAttrs>(op.attrs).axis;
  if (op.kind == OpKind::GatherTokens || op.kind == OpKind::ScatterTokens) return Axis::Tensor;
  return op.kind == OpKind::Barrier ? Axis::World : Axis::Data;
}

bool conflict(const Op& a, const Op& b) {
  for (std::size_t i = 0; i < a.operands.size(); ++i) {
    for (std::size_t j = 0; j < b.operands.size(); ++j) {
      if (!a.operands[i] || !a.operands[i].overlaps(b.operands[j])) continue;
      if (writes(spec_of(a.kind).operands[i].access) || writes(spec_of(b.kind).operands[j].access))
        return true;
    }
  }
  return false;
}

}  // namespace trimtab
