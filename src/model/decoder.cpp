#include "model/decoder.h"

#include "model/head.h"
#include "model/tensor_group.h"

namespace trimtab {
namespace {

struct Normed {
  View y;
  View rstd;
};

Normed norm_forward(Pass& pass, ParameterId weight, const View& x) {
  const std::string& name = pass.model.parameter(weight).name;
  const Normed normed{pass.builder.activation_like(name + ".normed", x),
                      pass.builder.activation(name + ".rstd", DType::F32, x.rows, 1)};
  pass.builder.emit(OpKind::RmsNorm, {x, pass.weights.value({weight}), normed.y, normed.rstd},
                    NormAttrs{pass.model.architecture.norm_epsilon});
  return normed;
}

View norm_backward(Pass& pass, ParameterId weight, const View& x, const View& rstd, const View& dy,
                   const View& dresidual) {
  const View dx = pass.builder.activation_like(pass.model.parameter(weight).name + ".dx", x);
  pass.builder.emit(OpKind::RmsNormBackward, {dy, x, pass.weights.value({weight}), rstd, dresidual,
                                              dx, pass.weights.gradient({weight})});
  return dx;
}

View swiglu(Pass& pass, const DecoderLayer& layer, const View& gate_up) {
  const View out =
      pass.builder.activation(layer.name + "swiglu", pass.dtype, gate_up.rows, gate_up.cols / 2);
  pass.builder.emit(OpKind::SwiGlu, {gate_up, out});
  return out;
}

/// The parts of a fused projection, or of its gradient.
struct Heads {
  View q;
  View k;
  View v;
  View rotated;  ///< q and k together.
};

Heads split_heads(const Model& model, const View& qkv) {
  const int64_t q = model.heads() * model.architecture.head_dim;
  const int64_t kv = model.kv_heads() * model.architecture.head_dim;
  return {qkv.columns(0, q), qkv.columns(q, kv), qkv.columns(q + kv, kv), qkv.columns(0, q + kv)};
}

AttentionAttrs attention_of(const Pass& pass) {
  return {pass.model.architecture.head_dim, pass.longest_row};
}

}  // namespace

Inputs feed_inputs(Builder& builder, const Architecture& architecture, int64_t capacity) {
  std::vector<Op> copies;
  const auto feed = [&](const char* name, Input input, Symbol symbol, int64_t cols = 1) {
    const View view = builder.activation(name, DType::I32, {capacity, symbol}, cols);
    Buffer staged = builder.program().buffer(view.buffer);
    staged.arena = builder.program().doorstep();
    const View fed = staged.arena == Arena::Device ? view : builder.add_buffer(staged);
    builder.emit(OpKind::Feed, {fed}, FeedAttrs{input});
    if (fed != view) copies.push_back({OpKind::Copy, {fed, view}});
    return view;
  };
  const View positions = feed("positions", Input::Positions, Symbol::Tokens);
  const Inputs inputs{
      .ids = feed("ids", Input::Ids, Symbol::Tokens),
      .row_ends = feed("row_ends", Input::RowEnds, Symbol::Rows),
      .keys = feed("keys", Input::Keys, Symbol::Tokens, 2),
      .rope_table =
          builder.activation("rope_table", DType::F32, positions.rows, architecture.head_dim),
      .supervised_index = feed("supervised_index", Input::SupervisedIndex, Symbol::Supervised),
      .supervised_keys = feed("supervised_keys", Input::SupervisedKeys, Symbol::Supervised, 2),
      .labels = feed("labels", Input::Labels, Symbol::Supervised)};
  // After all feeds: the host would have to wait for the device before each one that came later.
  for (Op& copy : copies) builder.emit(std::move(copy));
  builder.emit(OpKind::RopeTable, {positions, inputs.rope_table},
               RopeTableAttrs{architecture.rope_frequencies});
  return inputs;
}

View embedding_forward(Pass& pass) {
  const View x = pass.builder.activation("embedded", pass.dtype, pass.inputs.ids.rows,
                                         pass.model.architecture.hidden);
  for (const ParameterId slice : pass.model.embedding) {
    const Span& words = pass.model.parameter(slice).rows;
    const View addend = words.skipped == 0 ? View{} : x;
    pass.builder.emit({.kind = OpKind::GatherRows,
                       .operands = {pass.weights.value({slice}), pass.inputs.ids, x, addend},
                       .attrs = TableAttrs{words.skipped},
                       .cut = words.cut()});
  }
  return sum_tokens(pass, x);
}

void embedding_backward(Pass& pass, const View& dy) {
  const View dembedded = gather_tokens(pass, dy);
  for (const ParameterId slice : pass.model.embedding) {
    if (const View dtable = pass.weights.gradient({slice})) {
      const Span& words = pass.model.parameter(slice).rows;
      pass.builder.emit({.kind = OpKind::ScatterAddRows,
                         .operands = {dtable, pass.inputs.ids, dembedded},
                         .attrs = TableAttrs{words.skipped, pass.model.architecture.padding_id},
                         .cut = words.cut()});
    }
  }
}

LayerActivations layer_forward(Pass& pass, const DecoderLayer& layer, const View& x) {
  Builder& builder = pass.builder;
  LayerActivations saved;
  saved.x = x;

  const Normed attention_in = norm_forward(pass, layer.attention_norm, x);
  saved.attention_rstd = attention_in.rstd;
  saved.qkv = linear_forward(pass, layer.qkv, gather_tokens(pass, attention_in.y));
  const Heads heads = split_heads(pass.model, saved.qkv.y);
  builder.emit(OpKind::Rope, {heads.rotated, pass.inputs.rope_table}, RopeAttrs{});
  saved.attended = builder.activation_like(layer.name + "attended", heads.q);
  saved.logsumexp =
      builder.activation(layer.name + "logsumexp", DType::F32, heads.q.rows, pass.model.heads());
  builder.emit(OpKind::Attention,
               {heads.q, heads.k, heads.v, pass.inputs.row_ends, saved.attended, saved.logsumexp},
               attention_of(pass));
  saved.middle = linear_forward(pass, layer.attention_out, saved.attended, x);

  const Normed mlp_in = norm_forward(pass, layer.mlp_norm, saved.middle.y);
  saved.mlp_rstd = mlp_in.rstd;
  saved.gate_up = linear_forward(pass, layer.gate_up, gather_tokens(pass, mlp_in.y));
  saved.out =
      linear_forward(pass, layer.down, swiglu(pass, layer, saved.gate_up.y), saved.middle.y);
  return saved;
}

View layer_backward(Pass& pass, const DecoderLayer& layer, const LayerActivations& saved,
                    const View& dy) {
  Builder& builder = pass.builder;
  const View& gate_up = saved.gate_up.y;
  const View dswiglu =
      linear_backward(pass, layer.down, swiglu(pass, layer, gate_up), saved.out.reduced, dy);
  builder.emit(OpKind::SwiGluBackward, {gate_up, dswiglu});
  const View mlp_in = gather_tokens(pass, norm_forward(pass, layer.mlp_norm, saved.middle.y).y);
  const View dmlp_in = linear_backward(pass, layer.gate_up, mlp_in, saved.gate_up.reduced, gate_up);
  const View dmiddle =
      norm_backward(pass, layer.mlp_norm, saved.middle.y, saved.mlp_rstd, dmlp_in, dy);

  const View dattended =
      linear_backward(pass, layer.attention_out, saved.attended, saved.middle.reduced, dmiddle);
  const View dqkv = builder.activation_like(layer.name + "dqkv", saved.qkv.y);
  const Heads heads = split_heads(pass.model, saved.qkv.y);
  const Heads dheads = split_heads(pass.model, dqkv);
  builder.emit(OpKind::AttentionBackward,
               {heads.q, heads.k, heads.v, pass.inputs.row_ends, saved.attended, saved.logsumexp,
                dattended, dheads.q, dheads.k, dheads.v},
               attention_of(pass));
  builder.emit(OpKind::Rope, {dheads.rotated, pass.inputs.rope_table}, RopeAttrs{.inverse = true});
  const View attention_in =
      gather_tokens(pass, norm_forward(pass, layer.attention_norm, saved.x).y);
  const View dattention_in =
      linear_backward(pass, layer.qkv, attention_in, saved.qkv.reduced, dqkv);
  return norm_backward(pass, layer.attention_norm, saved.x, saved.attention_rstd, dattention_in,
                       dmiddle);
}

View head_loss(Pass& pass, const View& stream, const View& loss_sum) {
  const View x = gather_tokens(pass, stream);
  Builder& builder = pass.builder;
  const Inputs& inputs = pass.inputs;
  const View supervised = builder.activation("supervised", pass.dtype, inputs.labels.rows, x.cols);
  builder.emit(OpKind::GatherRows, {x, inputs.supervised_index, supervised, {}}, TableAttrs{});
  const Normed normed = norm_forward(pass, pass.model.final_norm, supervised);
  const HeadResult head = cross_entropy(pass, normed.y);
  builder.emit({.kind = OpKind::Sum,
                .operands = {head.losses, loss_sum},
                .attrs = SumAttrs{},
                .copies = pass.model.partition.tensor_ranks});
  if (!pass.training) return {};

  // The norm's backward is linear, so each rank takes its own term through it.
  const View dsupervised =
      norm_backward(pass, pass.model.final_norm, supervised, normed.rstd, head.dx, {});
  const View dx = builder.activation_like("supervised.dx", x);
  builder.emit(OpKind::Zero, {dx});
  builder.emit(OpKind::ScatterAddRows, {dx, inputs.supervised_index, dsupervised}, TableAttrs{});
  return sum_tokens(pass, dx);
}

}  // namespace trimtab
