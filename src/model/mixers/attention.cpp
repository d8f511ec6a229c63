#include "model/mixers/attention.h"

#include "core/text.h"
#include "model/attend.h"
#include "model/linear.h"
#include "model/module_builder.h"
#include "model/norm.h"
#include "ops/kinds/activation.h"
#include "ops/kinds/convert.h"
#include "ops/kinds/dropout.h"
#include "ops/kinds/heads.h"
#include "ops/kinds/residual.h"
#include "ops/kinds/transpose_heads.h"

namespace trimtab {
namespace {

enum Part : std::uint8_t { Query, Key, Value };
using Heads = std::array<View, 3>;

std::vector<LinearModule> qkv_modules(const AttentionSpec& spec, const ModuleBuilder& modules,
                                      const std::string& prefix) {
  const int ranks = modules.tensor_ranks();
  const std::string query = prefix + spec.names.query;
  const auto [q, k, v] = spec.projected();
  if (spec.qkv_form == QkvForm::ByHead) return {modules.in_runs(query, {q + k + v})};
  if (spec.qkv_form == QkvForm::InTurn) return {modules.in_runs(query, {q, k, v})};
  std::vector<LinearModule> all{{query, {{q, ranks}}}};
  const Span kv{k, ranks / spec.kv_copies(ranks)};
  if (k > 0) all.push_back({prefix + spec.names.key, {kv}});
  if (v > 0) all.push_back({prefix + spec.names.value, {kv}});
  return all;
}

class Attention final : public Mixer {
 public:
  Attention(const AttentionSpec& spec, ModuleBuilder& modules, const std::string& prefix)
      : spec_(spec),
        prefix_(prefix),
        heads_(modules.cut(spec.heads).size),
        q_width_(heads_ * spec.head_dim),
        kv_width_(modules.cut(spec.kv_heads).size * spec.head_dim),
        dropout_channels_(modules.cut(2 * spec.heads)),
        dropout_(modules.dropout(spec.dropout, dropout_channels_.total)),
        qkv_(modules.from_stream(prefix + "qkv", qkv_modules(spec, modules, prefix),
                                 spec.qkv_bias)) {
    const auto add_norm = [&](const std::string& name, int64_t heads) {
      if (name.empty()) return;
      const int64_t width = (spec.norms_all_heads ? heads : 1) * spec.head_dim;
      norms_.push_back(modules.head_norm(prefix + name, width));
      norms_.back().across_ranks = spec.norms_all_heads;
    };
    add_norm(spec.names.query_norm, spec.heads);
    if (!takes()) add_norm(spec.names.key_norm, spec.kv_heads);
    if (!takes() && spec.norms_values)
      norms_.push_back({spec.head_dim, modules.architecture().norm_epsilon, /*offset=*/1});
    out_ = modules.to_stream(prefix + "attention_out", prefix + spec.names.out,
                             modules.cut(spec.heads * spec.head_dim), spec.out_bias);
    if (spec.names.sinks.empty()) return;
    sinks_ = {
        modules.cut_vector(prefix + spec.names.sinks, "sinks", spec.heads,
                           {Initialiser::Kind::Normal, modules.architecture().initializer_range})};
  }

  Mixed forward(Pass& pass, const View& x, const Onto& onto) const override {
    const LinearResult qkv = linear_forward(pass, qkv_, x);
    const Attended saved = attend(pass, qkv.y);
    const LinearResult out = linear_forward(pass, out_, gated(pass, saved), onto);
    return {out.y, [this, &pass, qkv, saved, out](const View& dy, const Mixed::Input& input) {
              const View dgated = linear_backward(pass, out_, gated(pass, saved), out.adapted, dy);
              const View dqkv = attend_backward(pass, qkv.y, saved, dgated);
              return linear_backward(pass, qkv_, input(), qkv.adapted, dqkv);
            }};
  }

 private:
  /// The projection's outputs by what they are for. Some may lie in a buffer of their own, where
  /// the projection has them by head.
  struct Unpacked {
    Heads heads;
    View gate;
    View reordered;
  };

  struct Attended {
    View gate;
    std::array<NormedHeads, 3> normed;
    Heads seen;  ///< What attention saw.
    View out;
    View logsumexp;
  };

  [[nodiscard]] bool takes() const { return spec_.sharing == Sharing::Takes; }

  [[nodiscard]] int shared_as() const {
    return spec_.sharing == Sharing::None ? -1 : spec_.shared_as;
  }
  /// Through the pass. A long row has tables for that.
  [[nodiscard]] bool shares(const Pass& pass) const {
    return shared_as() >= 0 && pass.long_row == nullptr;
  }

  /// It may change `projected`.
  Attended attend(Pass& pass, const View& projected) const {
    Builder& builder = pass.builder;
    const Unpacked raw = unpacked(pass, projected);
    if (const View& in_order = raw.reordered)
      reorder(pass, projected.columns(0, in_order.cols), in_order, heads_);
    Attended saved{.gate = raw.gate, .seen = after_norms(pass, raw.heads)};
    for (std::size_t i = 0; i < norms_.size(); ++i)
      saved.normed[i] = norm_heads(pass, norms_[i], raw.heads[i], saved.seen[i]);
    rotate(pass, saved.seen, /*inverse=*/false);
    if (shares(pass) && !takes()) {
      // A copy, so that the rest of this layer's buffers can go.
      const View both = pass.keys_and_values[spec_.shared_as].value = room_for_shared(pass);
      for (const Part part : {Key, Value})
        builder.emit<ops::Convert>({.in = saved.seen[part], .out = of_shared(both, part)});
    } else if (shares(pass)) {
      for (const Part part : {Key, Value})
        saved.seen[part] = of_shared(pass.keys_and_values.at(spec_.shared_as).value, part);
    }
    saved.out = builder.activation_like(prefix_ + "attended", saved.seen[Query]);
    saved.logsumexp = builder.activation(prefix_ + "logsumexp", DType::F32, projected.rows, heads_);
    trimtab::attend(pass,
                    {.q = saved.seen[Query],
                     .k = saved.seen[Key],
                     .v = saved.seen[Value],
                     .out = saved.out,
                     .logsumexp = saved.logsumexp,
                     .head_keys = head_keys(pass)},
                    attrs(pass), shared_as());
    if (const View sinks = pass.weights.value(sinks_))
      builder.emit<ops::Sinks>({.sinks = sinks, .out = saved.out, .logsumexp = saved.logsumexp});
    return saved;
  }

  static View gated(Pass& pass, const Attended& saved) {
    if (!saved.gate) return saved.out;
    const View out = pass.beside(saved.out, ".gated");
    pass.builder.emit<ops::Activate>({.in = saved.gate, .up = saved.out, .out = out},
                                     {Activation::Sigmoid});
    return out;
  }

  /// Returns the gradient of `projected`. It may change `dout`.
  View attend_backward(Pass& pass, const View& projected, const Attended& saved,
                       const View& dout) const {
    Builder& builder = pass.builder;
    const View dprojected = builder.activation_like(prefix_ + "dqkv", projected);
    const Unpacked draw = unpacked(pass, dprojected);
    if (saved.gate) {
      builder.emit<ops::ActivateBackward>(
          {.in = saved.gate, .up = saved.out, .dout = dout, .din = draw.gate, .dup = dout},
          {Activation::Sigmoid});
    }
    if (const View dsinks = pass.weights.gradient(sinks_)) {
      builder.emit<ops::SinksGradient>({.sinks = pass.weights.value(sinks_),
                                        .out = saved.out,
                                        .logsumexp = saved.logsumexp,
                                        .dout = dout,
                                        .dsinks = dsinks});
    }
    Heads dseen = after_norms(pass, draw.heads);
    const View dshared = shares(pass) && takes() ? room_for_shared(pass) : View{};
    if (dshared) dseen = {dseen[Query], of_shared(dshared, Key), of_shared(dshared, Value)};
    trimtab::attend_backward(pass,
                             {.q = saved.seen[Query],
                              .k = saved.seen[Key],
                              .v = saved.seen[Value],
                              .out = saved.out,
                              .logsumexp = saved.logsumexp,
                              .dout = dout,
                              .dq = dseen[Query],
                              .dk = dseen[Key],
                              .dv = dseen[Value],
                              .head_keys = head_keys(pass)},
                             attrs(pass), shared_as());
    if (shares(pass)) {
      View& of_later = pass.keys_and_values.at(spec_.shared_as).gradient;
      for (const Part part : {Key, Value}) {
        if (of_later)
          builder.emit<ops::Residual>({.x = dseen[part], .addend = of_shared(of_later, part)});
      }
      of_later = dshared;
    }
    rotate(pass, dseen, /*inverse=*/true);
    View as_values;  // the keys' gradient from serving as values
    for (std::size_t i = norms_.size(); i-- > 0;) {
      const bool serves_twice = i == Value && draw.heads[Value] == draw.heads[Key];
      if (serves_twice) as_values = pass.beside(dseen[i], ".as_values");
      norm_heads_backward(pass, norms_[i], saved.normed[i], dseen[i],
                          serves_twice ? as_values : draw.heads[i], i == Key ? as_values : View{});
    }
    if (const View& in_order = draw.reordered)
      reorder(pass, in_order, dprojected.columns(0, in_order.cols), spec_.gated ? 2 : 3);
    return dprojected;
  }

  Unpacked unpacked(Pass& pass, const View& projected) const {
    const bool by_head = spec_.qkv_form == QkvForm::ByHead;
    const int64_t of_queries = (spec_.gated ? 2 : 1) * q_width_;
    Unpacked parts;
    if (by_head || spec_.gated)
      parts.reordered =
          pass.beside(by_head ? projected : projected.columns(0, of_queries), ".heads");
    parts.heads[Query] = (parts.reordered ? parts.reordered : projected).columns(0, q_width_);
    if (spec_.gated) parts.gate = parts.reordered.columns(q_width_, q_width_);
    if (takes()) return parts;
    const View& rest = by_head ? parts.reordered : projected;
    parts.heads[Key] = rest.columns(of_queries, kv_width_);
    parts.heads[Value] = rest.columns(rest.cols - kv_width_, kv_width_);
    return parts;
  }

  void reorder(Pass& pass, const View& in, const View& out, int64_t outer) const {
    pass.builder.emit<ops::TransposeHeads>({.in = in, .out = out},
                                           {.outer = outer, .head_dim = spec_.head_dim});
  }

  /// Those that are normed get room side by side, and the others stay where they are.
  Heads after_norms(Pass& pass, Heads heads) const {
    if (norms_.empty()) return heads;
    const View room =
        pass.builder.activation(prefix_ + "normed_heads", pass.dtype, heads[Query].rows,
                                q_width_ + (std::ssize(norms_) - 1) * kv_width_);
    int64_t first = 0;
    for (std::size_t i = 0; i < norms_.size(); first += heads[i++].cols)
      heads[i] = room.columns(first, heads[i].cols);
    return heads;
  }

  View room_for_shared(Pass& pass) const {
    return pass.builder.activation(prefix_ + "shared_heads", pass.dtype, pass.inputs.ids.rows,
                                   2 * kv_width_);
  }
  [[nodiscard]] View of_shared(const View& both, Part part) const {
    return both.columns(part == Key ? 0 : kv_width_, kv_width_);
  }

  /// Turns the queries and the layer's own keys, in one op if it can.
  void rotate(Pass& pass, const Heads& heads, bool inverse) const {
    if (spec_.rope.frequencies.empty()) return;
    const auto turn = [&](const View& x, const Rope& rope) {
      pass.builder.emit<ops::Rope>({.x = x, .table = pass.rope_table(rope)},
                                   {.inverse = inverse, .head_dim = spec_.head_dim});
    };
    const Rope plain = pass.longest_sequence > spec_.rope.context
                           ? Rope{spec_.rope.frequencies, spec_.rope.scale, spec_.rope.context,
                                  spec_.rope.long_frequencies}
                           : Rope{spec_.rope.frequencies, spec_.rope.scale};
    const bool grows = spec_.rope.growth != 0 && plain.context > 0;
    const bool together =
        !takes() && !grows && heads[Query].columns(q_width_, kv_width_) == heads[Key];
    turn(heads[Query].columns(0, q_width_ + (together ? kv_width_ : 0)),
         grows ? spec_.rope : plain);
    if (!together && !takes()) turn(heads[Key], plain);
  }

  [[nodiscard]] AttentionAttrs attrs(const Pass& pass) const {
    return {.head_dim = spec_.head_dim,
            .longest_row = pass.longest_sequence,
            .window = spec_.window < pass.longest_sequence ? spec_.window : 0,
            .dropout = pass.training ? dropout_.probability : 0,
            .scale = spec_.scale,
            .softcap = spec_.softcap};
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

  AttentionSpec spec_;
  std::string prefix_;
  int64_t heads_;  ///< The rank's, as are the next.
  int64_t q_width_;
  int64_t kv_width_;
  Span dropout_channels_;  ///< Two give a head its key.
  DropoutAttrs dropout_;
  Linear qkv_;
  std::vector<HeadNorm> norms_;  ///< Of as many of the queries, keys and values as have one.
  Linear out_;
  Fused sinks_;
};

}  // namespace

std::unique_ptr<Mixer> AttentionSpec::build(ModuleBuilder& modules,
                                            const std::string& prefix) const {
  return std::make_unique<Attention>(*this, modules, prefix);
}

std::array<int64_t, 3> AttentionSpec::projected() const {
  const int64_t keys = sharing == Sharing::Takes ? 0 : kv_heads * head_dim;
  const bool keys_serve = qkv_form == QkvForm::Separate && names.value.empty();
  return {(gated ? 2 : 1) * heads * head_dim, keys, keys_serve ? 0 : keys};
}

/// Each rank needs as many query heads, and whole key and value heads.
bool AttentionSpec::divides_among(int64_t tensor_ranks) const {
  const bool may_copy = qkv_form == QkvForm::Separate && !norms_all_heads;
  return heads % tensor_ranks == 0 &&
         (kv_heads % tensor_ranks == 0 || (may_copy && tensor_ranks % kv_heads == 0));
}

int AttentionSpec::kv_copies(int tensor_ranks) const {
  return static_cast<int>(ceil_div(tensor_ranks, kv_heads));
}

MixerCost AttentionSpec::cost(int64_t hidden) const {
  const auto [q, k, v] = projected();
  const int64_t weights = (q + k + v + heads * head_dim) * hidden;
  return {.weights = weights, .per_token = weights, .per_pair = 2 * heads * head_dim};
}

std::string AttentionSpec::summary() const { return cat(heads, " heads of ", head_dim); }

}  // namespace trimtab
