#include "model/decoder.h"

#include "model/head.h"
#include "model/norm.h"
#include "model/tensor_group.h"
#include "ops/kinds/copy.h"
#include "ops/kinds/gelu.h"
#include "ops/kinds/host.h"
#include "ops/kinds/rope.h"
#include "ops/kinds/rows.h"
#include "ops/kinds/sum.h"
#include "ops/kinds/swiglu.h"
#include "ops/kinds/zero.h"

namespace trimtab {
namespace {

GeluAttrs gelu_of(const Pass& pass) {
  return {pass.model.architecture.activation == Activation::GeluByTanh};
}

bool is_gated(const Pass& pass) { return pass.model.architecture.activation == Activation::SwiGlu; }

View activate(Pass& pass, const DecoderLayer& layer, const View& in) {
  const View out = pass.builder.activation(layer.name + (is_gated(pass) ? "swiglu" : "gelu"),
                                           pass.dtype, in.rows, in.cols / (is_gated(pass) ? 2 : 1));
  if (is_gated(pass)) {
    pass.builder.emit<ops::SwiGlu>({.gate_up = in, .out = out});
  } else {
    pass.builder.emit<ops::Gelu>({.in = in, .out = out}, gelu_of(pass));
  }
  return out;
}

/// Replaces `in` by its gradient.
void activate_backward(Pass& pass, const View& in, const View& dout) {
  if (is_gated(pass)) {
    pass.builder.emit<ops::SwiGluBackward>({.gate_up = in, .dout = dout});
  } else {
    pass.builder.emit<ops::GeluBackward>({.in = in, .dout = dout}, gelu_of(pass));
  }
}

View mlp_input(const Pass& pass, const LayerActivations& saved) {
  return pass.model.architecture.parallel_residual ? saved.x : saved.middle.y;
}

}  // namespace

Inputs feed_inputs(Builder& builder, const Architecture& architecture, int64_t capacity) {
  std::vector<Op> copies;
  const auto feed = [&](const char* name, Input input, Symbol symbol, int64_t cols = 1) {
    const View view = builder.activation(name, DType::I32, {capacity, symbol}, cols);
    Buffer staged = builder.program().buffer(view.buffer);
    staged.arena = builder.program().io_arena();
    const View fed = staged.arena == Arena::Device ? view : builder.add_buffer(staged);
    builder.emit<ops::Feed>({.out = fed}, {input});
    if (fed != view) copies.push_back(make_op<ops::Copy>({.in = fed, .out = view}));
    return view;
  };
  Inputs inputs{
      .ids = feed("ids", Input::Ids, Symbol::Tokens),
      .positions = feed("positions", Input::Positions, Symbol::Tokens),
      .row_ends = feed("row_ends", Input::RowEnds, Symbol::Rows),
      .keys = feed("keys", Input::Keys, Symbol::Tokens, 2),
      .supervised_index = feed("supervised_index", Input::SupervisedIndex, Symbol::Supervised),
      .supervised_keys = feed("supervised_keys", Input::SupervisedKeys, Symbol::Supervised, 2),
      .labels = feed("labels", Input::Labels, Symbol::Supervised)};
  // After all feeds: the host would have to wait for the device before each one that came later.
  for (Op& copy : copies) builder.emit(std::move(copy));
  if (const auto& [frequencies, scale] = architecture.rope; !frequencies.empty()) {
    inputs.rope_table =
        builder.activation("rope_table", DType::F32, inputs.ids.rows, 2 * std::ssize(frequencies));
    builder.emit<ops::RopeTable>({.positions = inputs.positions, .table = inputs.rope_table},
                                 {frequencies, scale});
  }
  return inputs;
}

LayerActivations layer_forward(Pass& pass, const DecoderLayer& layer, const View& x) {
  LayerActivations saved{x};
  const Normed attention_in = norm_forward(pass, layer.attention_norm, x);
  saved.attention_rstd = attention_in.rstd;
  saved.qkv = linear_forward(pass, layer.qkv, gather_tokens(pass, attention_in.y));
  saved.attended = attention_forward(pass, layer, saved.qkv.y);
  saved.middle = linear_forward(pass, layer.attention_out, saved.attended.out, x);

  const Normed mlp_in = norm_forward(pass, layer.mlp_norm, mlp_input(pass, saved));
  saved.mlp_rstd = mlp_in.rstd;
  saved.mlp_in = linear_forward(pass, layer.mlp_in, gather_tokens(pass, mlp_in.y));
  saved.out =
      linear_forward(pass, layer.down, activate(pass, layer, saved.mlp_in.y), saved.middle.y);
  return saved;
}

View layer_backward(Pass& pass, const DecoderLayer& layer, const LayerActivations& saved,
                    const View& dy) {
  const auto normed_again = [&](const Norm& norm, const View& x) {
    return gather_tokens(pass, norm_forward(pass, norm, x).y);
  };
  const View& wide = saved.mlp_in.y;
  activate_backward(
      pass, wide,
      linear_backward(pass, layer.down, activate(pass, layer, wide), saved.out.reduced, dy));
  const View mlp_x = mlp_input(pass, saved);
  const View dmlp_in = linear_backward(pass, layer.mlp_in, normed_again(layer.mlp_norm, mlp_x),
                                       saved.mlp_in.reduced, wide);
  const View dresidual = norm_backward(pass, layer.mlp_norm, mlp_x, saved.mlp_rstd, dmlp_in, dy);

  const View dattended =
      linear_backward(pass, layer.attention_out, saved.attended.out, saved.middle.reduced,
                      pass.model.architecture.parallel_residual ? dy : dresidual);
  const View dqkv = attention_backward(pass, layer, saved.attended, dattended);
  const View dattention_in = linear_backward(
      pass, layer.qkv, normed_again(layer.attention_norm, saved.x), saved.qkv.reduced, dqkv);
  return norm_backward(pass, layer.attention_norm, saved.x, saved.attention_rstd, dattention_in,
                       dresidual);
}

View head_loss(Pass& pass, const View& stream, const View& loss_sum) {
  const View x = gather_tokens(pass, stream);
  Builder& builder = pass.builder;
  const Inputs& inputs = pass.inputs;
  const View supervised = builder.activation("supervised", pass.dtype, inputs.labels.rows, x.cols);
  builder.emit<ops::GatherRows>({.table = x, .index = inputs.supervised_index, .out = supervised});
  const Normed normed = norm_forward(pass, pass.model.final_norm, supervised);
  const HeadResult head = cross_entropy(pass, normed.y);
  builder.emit<ops::Sum>({.in = head.losses, .total = loss_sum}, {},
                         {.copies = pass.model.partition.tensor_ranks});
  if (!pass.training) return {};

  // The norm's backward is linear, so each rank takes its own term through it.
  const View dsupervised =
      norm_backward(pass, pass.model.final_norm, supervised, normed.rstd, head.dx, {});
  const View dx = builder.activation_like("supervised.dx", x);
  builder.emit<ops::Zero>({.out = dx});
  builder.emit<ops::ScatterAddRows>(
      {.table = dx, .index = inputs.supervised_index, .in = dsupervised});
  return sum_tokens(pass, dx);
}

}  // namespace trimtab
