#include "model/mixers/attention.h"

#include <array>

#include "core/text.h"
#include "model/linear.h"
#include "model/module_builder.h"
#include "ops/kinds/attention.h"
#include "ops/kinds/dropout.h"
#include "ops/kinds/norm.h"
#include "ops/kinds/rope.h"
#include "ops/kinds/transpose_heads.h"

namespace trimtab {
namespace {

std::vector<LinearModule> qkv_modules(const AttentionSpec& spec, const std::string& prefix,
                                      int ranks) {
  const std::string query = prefix + spec.names.query;
  const int64_t q = spec.heads * spec.head_dim;
  if (spec.qkv_form == QkvForm::Separate) {
    const Span kv{spec.kv_heads * spec.head_dim, ranks / spec.kv_copies(ranks)};
    return {
        {query, {{q, ranks}}}, {prefix + spec.names.key, {kv}}, {prefix + spec.names.value, {kv}}};
  }
  if (spec.qkv_form == QkvForm::ByHead || ranks == 1) return {{query, {{3 * q, ranks}}}};
  return {{query, {{q, ranks, 0}, {q, ranks, q}, {q, ranks, 2 * q}}}};
}

class Attention final : public Mixer {
 public:
  Attention(const AttentionSpec& spec, ModuleBuilder& modules, const std::string& prefix)
      : prefix_(prefix),
        heads_(modules.cut(spec.heads).size),
        kv_heads_(modules.cut(spec.kv_heads).size),
        head_dim_(spec.head_dim),
        by_head_(spec.qkv_form == QkvForm::ByHead),
        window_(spec.window),
        dropout_channels_(modules.cut(2 * spec.heads)),
        dropout_(modules.dropout(spec.dropout, dropout_channels_.total)),
        qkv_(modules.from_stream(prefix + "qkv", qkv_modules(spec, prefix, modules.tensor_ranks()),
                                 spec.qkv_bias)) {
    for (const std::string& name : {spec.names.query_norm, spec.names.key_norm}) {
      if (!name.empty()) head_norms_.push_back(modules.head_norm(prefix + name, head_dim_));
    }
    out_ = modules.to_stream(prefix + "attention_out", prefix + spec.names.out,
                             modules.cut(spec.heads * head_dim_), spec.out_bias);
  }

  Mixed forward(Pass& pass, const View& x, const View& residual) const override {
    const LinearResult qkv = linear_forward(pass, qkv_, x);
    const Attended saved = attend(pass, qkv.y);
    const LinearResult out = linear_forward(pass, out_, saved.out, residual);
    return {out.y, [this, &pass, qkv, saved, out](const View& dy, const Mixed::Input& input) {
              const View dattended = linear_backward(pass, out_, saved.out, out.reduced, dy);
              const View dqkv = attend_backward(pass, saved, dattended);
              return linear_backward(pass, qkv_, input(), qkv.reduced, dqkv);
            }};
  }

 private:
  struct Attended {
    View qkv;                  ///< In that order, whatever the projection's was.
    View rotated;              ///< The queries and keys that attention saw.
    std::array<View, 2> rstd;  ///< Of their heads, where those are normed.
    View out;
    View logsumexp;
  };

  /// It may change `projected`.
  Attended attend(Pass& pass, const View& projected) const {
    Builder& builder = pass.builder;
    Attended saved{reordered(pass, "heads", projected, heads_)};
    saved.rotated = room_for_rotated(pass, "normed_heads", saved.qkv);
    const auto raw = split_heads(saved.qkv);
    const auto seen = split_heads(saved.rotated);
    for (std::size_t i = 0; i < head_norms_.size(); ++i) {
      saved.rstd[i] = builder.activation(prefix_ + "head_rstd", DType::F32, raw[i].rows,
                                         raw[i].cols / head_dim_);
      builder.emit<ops::HeadNorm>({.x = raw[i],
                                   .weight = pass.weights.value({head_norms_[i]}),
                                   .y = seen[i],
                                   .rstd = saved.rstd[i]},
                                  {pass.model.architecture.norm_epsilon});
    }
    rotate(pass, saved.rotated, /*inverse=*/false);
    saved.out = builder.activation_like(prefix_ + "attended", raw[0]);
    saved.logsumexp = builder.activation(prefix_ + "logsumexp", DType::F32, projected.rows, heads_);
    builder.emit<ops::Attention>({.q = seen[0],
                                  .k = seen[1],
                                  .v = raw[2],
                                  .row_ends = pass.inputs.row_ends,
                                  .out = saved.out,
                                  .logsumexp = saved.logsumexp,
                                  .head_keys = head_keys(pass)},
                                 attrs(pass));
    return saved;
  }

  /// Returns the gradient of `projected`.
  View attend_backward(Pass& pass, const Attended& saved, const View& dout) const {
    const View dqkv = pass.builder.activation_like(prefix_ + "dqkv", saved.qkv);
    const View drotated = room_for_rotated(pass, "dnormed_heads", dqkv);
    const auto raw = split_heads(saved.qkv);
    const auto seen = split_heads(saved.rotated);
    const auto draw = split_heads(dqkv);
    const auto dseen = split_heads(drotated);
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
                                               .head_keys = head_keys(pass)},
                                              attrs(pass));
    rotate(pass, drotated, /*inverse=*/true);
    for (std::size_t i = 0; i < head_norms_.size(); ++i) {
      const Fused weight{head_norms_[i]};
      pass.builder.emit<ops::HeadNormBackward>({.dy = dseen[i],
                                                .x = raw[i],
                                                .weight = pass.weights.value(weight),
                                                .rstd = saved.rstd[i],
                                                .dx = draw[i],
                                                .dweight = pass.weights.gradient(weight)});
    }
    return reordered(pass, "dheads", dqkv, 3);
  }

  /// The queries, keys and values among a buffer's columns. It need not have the last.
  [[nodiscard]] std::array<View, 3> split_heads(const View& qkv) const {
    const int64_t q = heads_ * head_dim_;
    const int64_t kv = kv_heads_ * head_dim_;
    return {qkv.columns(0, q), qkv.columns(q, kv), qkv.columns(q + kv, kv)};
  }

  /// The queries and keys of `qkv`, or a buffer of their own if their heads are normed first.
  View room_for_rotated(Pass& pass, const char* name, const View& qkv) const {
    const View both = qkv.columns(0, (heads_ + kv_heads_) * head_dim_);
    return head_norms_.empty() ? both : pass.builder.activation_like(prefix_ + name, both);
  }

  void rotate(Pass& pass, const View& heads, bool inverse) const {
    if (!pass.inputs.rope_table) return;
    pass.builder.emit<ops::Rope>({.x = heads, .table = pass.inputs.rope_table},
                                 {.inverse = inverse, .head_dim = head_dim_});
  }

  /// Where the projection's outputs are by head, turns their order into the other or back.
  View reordered(Pass& pass, const char* name, const View& in, int64_t outer) const {
    if (!by_head_) return in;
    const View out = pass.builder.activation_like(prefix_ + name, in);
    pass.builder.emit<ops::TransposeHeads>({.in = in, .out = out},
                                           {.outer = outer, .head_dim = head_dim_});
    return out;
  }

  [[nodiscard]] AttentionAttrs attrs(const Pass& pass) const {
    return {.head_dim = head_dim_,
            .longest_row = pass.longest_row,
            .window = window_ < pass.longest_row ? window_ : 0,
            .dropout = pass.training ? dropout_.probability : 0};
  }

  /// The dropout keys of the rank's heads, if any. The backward derives them again.
  View head_keys(Pass& pass) const {
    if (!pass.drops(dropout_)) return {};
    const View keys = pass.builder.activation(prefix_ + "head_keys", DType::I32,
                                              pass.inputs.keys.rows, dropout_channels_.size);
    pass.builder.emit<ops::SplitKeys>({.keys = pass.inputs.keys, .out = keys}, dropout_,
                                      {.cut = dropout_channels_.cut()});
    return keys;
  }

  std::string prefix_;
  int64_t heads_;  ///< The rank's, as are the next.
  int64_t kv_heads_;
  int64_t head_dim_;
  bool by_head_;
  int64_t window_;
  Span dropout_channels_;  ///< Two give a head its key.
  DropoutAttrs dropout_;
  Linear qkv_;
  std::vector<ParameterId> head_norms_;  ///< Of the queries and of the keys, or none.
  Linear out_;
};

}  // namespace

std::unique_ptr<Mixer> AttentionSpec::build(ModuleBuilder& modules,
                                            const std::string& prefix) const {
  return std::make_unique<Attention>(*this, modules, prefix);
}

/// Each rank needs as many query heads, and whole key and value heads.
bool AttentionSpec::divides_among(int64_t tensor_ranks) const {
  return heads % tensor_ranks == 0 &&
         (kv_heads % tensor_ranks == 0 || tensor_ranks % kv_heads == 0);
}

int AttentionSpec::kv_copies(int tensor_ranks) const {
  return static_cast<int>(ceil_div(tensor_ranks, kv_heads));
}

MixerCost AttentionSpec::cost(int64_t hidden) const {
  const int64_t weights = 2 * (heads + kv_heads) * head_dim * hidden;
  return {.weights = weights, .per_token = weights, .per_pair = 2 * heads * head_dim};
}

std::string AttentionSpec::summary() const { return cat(heads, " heads of ", head_dim); }

}  // namespace trimtab
