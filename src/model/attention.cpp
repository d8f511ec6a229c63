#include "model/attention.h"

#include "ops/kinds/attention.h"
#include "ops/kinds/dropout.h"
#include "ops/kinds/norm.h"
#include "ops/kinds/rope.h"
#include "ops/kinds/transpose_heads.h"

namespace trimtab {
namespace {

/// The queries, keys and values among a buffer's columns. It need not have the last.
std::array<View, 3> split_heads(const Model& model, const View& qkv) {
  const int64_t q = model.heads() * model.architecture.head_dim;
  const int64_t kv = model.kv_heads() * model.architecture.head_dim;
  return {qkv.columns(0, q), qkv.columns(q, kv), qkv.columns(q + kv, kv)};
}

/// The queries and keys of `qkv`, or a buffer of their own if their heads are normed first.
View room_for_rotated(Pass& pass, const DecoderLayer& layer, const char* name, const View& qkv) {
  const View both = qkv.columns(0, qkv.cols - split_heads(pass.model, qkv)[2].cols);
  return layer.head_norms.empty() ? both : pass.builder.activation_like(layer.name + name, both);
}

void rotate(Pass& pass, const View& heads, bool inverse) {
  if (!pass.inputs.rope_table) return;
  pass.builder.emit<ops::Rope>({.x = heads, .table = pass.inputs.rope_table},
                               {inverse, pass.model.architecture.head_dim});
}

/// Where the projection's outputs are by head, turns their order into the other or back.
View reordered(Pass& pass, const std::string& name, const View& in, int64_t outer) {
  if (pass.model.architecture.qkv_form != QkvForm::ByHead) return in;
  const View out = pass.builder.activation_like(name, in);
  pass.builder.emit<ops::TransposeHeads>({.in = in, .out = out},
                                         {outer, pass.model.architecture.head_dim});
  return out;
}

AttentionAttrs attrs_of(const Pass& pass, const DecoderLayer& layer) {
  return {pass.model.architecture.head_dim, pass.longest_row,
          layer.window < pass.longest_row ? layer.window : 0,
          pass.training ? layer.attention_dropout.probability : 0};
}

/// The dropout keys of the rank's heads, if any. The backward derives them again.
View head_keys(Pass& pass, const DecoderLayer& layer) {
  if (!pass.drops(layer.attention_dropout)) return {};
  const Model& model = pass.model;
  const View keys = pass.builder.activation(layer.name + "head_keys", DType::I32,
                                            pass.inputs.keys.rows, 2 * model.heads());
  pass.builder.emit<ops::SplitKeys>(
      {.keys = pass.inputs.keys, .out = keys}, layer.attention_dropout,
      {.cut = Span{2 * model.architecture.heads, model.partition.tensor_ranks}.cut()});
  return keys;
}

}  // namespace

Attended attention_forward(Pass& pass, const DecoderLayer& layer, const View& projected) {
  Builder& builder = pass.builder;
  const Architecture& a = pass.model.architecture;
  Attended saved{reordered(pass, layer.name + "heads", projected, pass.model.heads())};
  saved.rotated = room_for_rotated(pass, layer, "normed_heads", saved.qkv);
  const auto raw = split_heads(pass.model, saved.qkv);
  const auto seen = split_heads(pass.model, saved.rotated);
  for (std::size_t i = 0; i < layer.head_norms.size(); ++i) {
    saved.rstd[i] = builder.activation(layer.name + "head_rstd", DType::F32, raw[i].rows,
                                       raw[i].cols / a.head_dim);
    builder.emit<ops::HeadNorm>({.x = raw[i],
                                 .weight = pass.weights.value({layer.head_norms[i]}),
                                 .y = seen[i],
                                 .rstd = saved.rstd[i]},
                                {a.norm_epsilon});
  }
  rotate(pass, saved.rotated, /*inverse=*/false);
  saved.out = builder.activation_like(layer.name + "attended", raw[0]);
  saved.logsumexp =
      builder.activation(layer.name + "logsumexp", DType::F32, projected.rows, pass.model.heads());
  builder.emit<ops::Attention>({.q = seen[0],
                                .k = seen[1],
                                .v = raw[2],
                                .row_ends = pass.inputs.row_ends,
                                .out = saved.out,
                                .logsumexp = saved.logsumexp,
                                .head_keys = head_keys(pass, layer)},
                               attrs_of(pass, layer));
  return saved;
}

View attention_backward(Pass& pass, const DecoderLayer& layer, const Attended& saved,
                        const View& dout) {
  const View dqkv = pass.builder.activation_like(layer.name + "dqkv", saved.qkv);
  const View drotated = room_for_rotated(pass, layer, "dnormed_heads", dqkv);
  const auto raw = split_heads(pass.model, saved.qkv);
  const auto seen = split_heads(pass.model, saved.rotated);
  const auto draw = split_heads(pass.model, dqkv);
  const auto dseen = split_heads(pass.model, drotated);
  pass.builder.emit<ops::AttentionBackward>({.q = seen[0],
                                             .k = seen[1],
                                             .v = raw[2],
                                             .row_ends = pass.inputs.row_ends,
                                             .out = saved.out,
                                             .logsumexp = saved.logsumexp,
                                             .dout = dout,
                                             .dq = dseen[0],
                                             .dk = dseen[1],
                                             .dv = draw[2],
                                             .head_keys = head_keys(pass, layer)},
                                            attrs_of(pass, layer));
  rotate(pass, drotated, /*inverse=*/true);
  for (std::size_t i = 0; i < layer.head_norms.size(); ++i) {
    const Fused weight{layer.head_norms[i]};
    pass.builder.emit<ops::HeadNormBackward>({.dy = dseen[i],
                                              .x = raw[i],
                                              .weight = pass.weights.value(weight),
                                              .rstd = saved.rstd[i],
                                              .dx = draw[i],
                                              .dweight = pass.weights.gradient(weight)});
  }
  return reordered(pass, layer.name + "dheads", dqkv, 3);
}

}  // namespace trimtab
