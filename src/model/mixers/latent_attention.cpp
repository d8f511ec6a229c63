#include "model/mixers/latent_attention.h"

#include "core/text.h"
#include "model/attend.h"
#include "model/linear.h"
#include "model/module_builder.h"
#include "model/norm.h"
#include "ops/kinds/heads.h"

namespace trimtab {
namespace {

using Moves = std::vector<AddHeadsAttrs>;

/// Adds the channels to `to`, or on the way `back` the other way.
void add_heads(Pass& pass, const Moves& moves, const View& from, const View& to, bool back) {
  for (AddHeadsAttrs move : moves) {
    if (back) std::swap(move.in, move.out);
    pass.builder.emit<ops::AddHeads>({.in = back ? to : from, .out = back ? from : to}, move);
  }
}

/// A latent's norm and the projection from it.
struct Widening {
  HeadNorm norm;
  Linear linear;

  struct Saved {
    NormedHeads read;
    View normed;
    LinearResult result;
  };

  Saved forward(Pass& pass, const View& latent) const {
    const View normed = pass.beside(latent, ".normed");
    const NormedHeads read = norm_heads(pass, norm, latent, normed);
    return {read, normed, linear_forward(pass, linear, normed)};
  }

  /// Writes the rank's term of the latent's gradient.
  void backward(Pass& pass, const Saved& saved, const View& dy, const View& dlatent) const {
    const View dnormed = linear_backward_term(pass, linear, saved.normed, saved.result.adapted, dy);
    norm_heads_backward(pass, norm, saved.read, dnormed, dlatent);
  }
};

/// Attention sees heads of one size, padded with zeros, whose first channels are those that turn.
class LatentAttention final : public Mixer {
 public:
  LatentAttention(const LatentAttentionSpec& spec, ModuleBuilder& modules, std::string prefix)
      : spec_(spec),
        prefix_(std::move(prefix) + "self_attn."),
        heads_(modules.cut(spec.heads).size),
        head_dim_(std::max(spec.plain_dim + spec.rope_dim, spec.value_dim)) {
    const Span queries = modules.cut(spec.heads * (spec.plain_dim + spec.rope_dim));
    const LinearModule first = spec.query_rank > 0
                                   ? LinearModule{prefix_ + "q_a_proj", {Span{spec.query_rank}}}
                                   : LinearModule{prefix_ + "q_proj", {queries}};
    in_ = modules.from_stream(
        prefix_ + "latents",
        {first, {prefix_ + "kv_a_proj_with_mqa", {Span{spec.kv_rank + spec.rope_dim}}}}, spec.bias);
    const auto widening = [&](const std::string& name, int64_t rank, Span outputs) {
      Widening own{modules.head_norm(name + "_a_layernorm", rank),
                   modules.linear(name + "_heads", {{name + "_b_proj", {outputs}}}, {rank}, false)};
      own.norm.epsilon = 1e-6F;  // whatever the config says, as in Transformers
      return own;
    };
    if (spec.query_rank > 0) queries_ = widening(prefix_ + "q", spec.query_rank, queries);
    kv_ = widening(prefix_ + "kv", spec.kv_rank,
                   modules.cut(spec.heads * (spec.plain_dim + spec.value_dim)));
    out_ = modules.to_stream(prefix_ + "out", prefix_ + "o_proj",
                             modules.cut(spec.heads * spec.value_dim), spec.bias);
  }

  Mixed forward(Pass& pass, const View& x, const Onto& onto) const override {
    const LinearResult in = linear_forward(pass, in_, x);
    const Parts parts = parts_of(in.y);
    const Widening::Saved q = queries_ ? queries_->forward(pass, parts.query) : Widening::Saved{};
    const Widening::Saved kv = kv_.forward(pass, parts.latent);
    const View seen = pass.filled(pass.room(prefix_ + "heads", pass.dtype, x.rows, 3 * width()));
    arrange(pass, {queries_ ? q.result.y : parts.query, kv.result.y, parts.turning}, seen, false);
    rotate(pass, seen, /*inverse=*/false);
    const View attended = pass.room(prefix_ + "attended", pass.dtype, x.rows, width());
    const View logsumexp = pass.room(prefix_ + "logsumexp", DType::F32, x.rows, heads_);
    attend(pass,
           {.q = third(seen, 0),
            .k = third(seen, 1),
            .v = third(seen, 2),
            .out = attended,
            .logsumexp = logsumexp},
           attrs(pass));
    const LinearResult out = linear_forward(pass, out_, resized(pass, attended), onto);

    return {out.y, [=, this, &pass](const View& dy, const Mixed::Input& input) {
              const View dout =
                  linear_backward(pass, out_, resized(pass, attended), out.adapted, dy);
              const View dseen = pass.beside(seen, ".gradient");
              attend_backward(pass,
                              {.q = third(seen, 0),
                               .k = third(seen, 1),
                               .v = third(seen, 2),
                               .out = attended,
                               .logsumexp = logsumexp,
                               .dout = resized(pass, dout),
                               .dq = third(dseen, 0),
                               .dk = third(dseen, 1),
                               .dv = third(dseen, 2)},
                              attrs(pass));
              rotate(pass, dseen, /*inverse=*/true);
              const auto zeros = [&](const View& like) {
                return pass.filled(pass.beside(like, ".gradient"));
              };
              const View din = zeros(in.y);
              const Parts dparts = parts_of(din);
              const Parts dwide{queries_ ? zeros(q.result.y) : dparts.query, zeros(kv.result.y),
                                dparts.turning};
              arrange(pass, dwide, dseen, /*back=*/true);
              if (queries_) queries_->backward(pass, q, dwide.query, dparts.query);
              kv_.backward(pass, kv, dwide.latent, dparts.latent);
              return linear_backward(pass, in_, input(), in.adapted, din);
            }};
  }

 private:
  /// Before or after they are widened.
  struct Parts {
    View query;
    View latent;
    View turning;
  };

  [[nodiscard]] int64_t width() const { return heads_ * head_dim_; }
  [[nodiscard]] View third(const View& all, int64_t index) const {
    return all.columns(index * width(), width());
  }

  [[nodiscard]] Parts parts_of(const View& in) const {
    const int64_t of_queries = in.cols - spec_.kv_rank - spec_.rope_dim;
    return {in.columns(0, of_queries), in.columns(of_queries, spec_.kv_rank),
            in.columns(in.cols - spec_.rope_dim, spec_.rope_dim)};
  }

  /// The channels that turn, in the order in which ops::Rope pairs them.
  [[nodiscard]] Moves turning(int64_t head_step, int64_t first) const {
    if (!spec_.interleaved) return {{heads_, spec_.rope_dim, {head_step, first}, {head_dim_}}};
    const int64_t pairs = spec_.rope_dim / 2;
    return {{heads_, pairs, {head_step, first, 2}, {head_dim_}},
            {heads_, pairs, {head_step, first + 1, 2}, {head_dim_, pairs}}};
  }

  void arrange(Pass& pass, const Parts& wide, const View& seen, bool back) const {
    const int64_t plain = spec_.plain_dim;
    const int64_t of_query = plain + spec_.rope_dim;
    const int64_t of_kv = plain + spec_.value_dim;
    const AddHeadsAttrs::Side after_turning{head_dim_, spec_.rope_dim};
    add_heads(pass, turning(of_query, plain), wide.query, third(seen, 0), back);
    add_heads(pass, {{heads_, plain, {of_query}, after_turning}}, wide.query, third(seen, 0), back);
    add_heads(pass, turning(0, 0), wide.turning, third(seen, 1), back);
    add_heads(pass, {{heads_, plain, {of_kv}, after_turning}}, wide.latent, third(seen, 1), back);
    add_heads(pass, {{heads_, spec_.value_dim, {of_kv, plain}, {head_dim_}}}, wide.latent,
              third(seen, 2), back);
  }

  /// Padded values without their padding, and others with it.
  View resized(Pass& pass, const View& values) const {
    if (spec_.value_dim == head_dim_) return values;
    const int64_t from = values.cols / heads_;
    const int64_t to = from == head_dim_ ? spec_.value_dim : head_dim_;
    const View out =
        pass.filled(pass.room(prefix_ + "values", pass.dtype, values.rows, heads_ * to));
    add_heads(pass, {{heads_, spec_.value_dim, {from}, {to}}}, values, out, /*back=*/false);
    return out;
  }

  void rotate(Pass& pass, const View& seen, bool inverse) const {
    pass.builder.emit<ops::Rope>(
        {.x = seen.columns(0, 2 * width()), .table = pass.rope_table(spec_.rope)},
        {.inverse = inverse, .head_dim = head_dim_});
  }

  [[nodiscard]] AttentionAttrs attrs(const Pass& pass) const {
    return {.head_dim = head_dim_, .longest_row = pass.longest_sequence, .scale = spec_.scale};
  }

  LatentAttentionSpec spec_;
  std::string prefix_;
  int64_t heads_;  ///< The rank's.
  int64_t head_dim_;
  Linear in_;  ///< The queries or their latent, the latent of keys and values, the turning keys.
  std::optional<Widening> queries_;
  Widening kv_;
  Linear out_;
};

}  // namespace

std::unique_ptr<Mixer> LatentAttentionSpec::build(ModuleBuilder& modules,
                                                  const std::string& prefix) const {
  return std::make_unique<LatentAttention>(*this, modules, prefix);
}

bool LatentAttentionSpec::divides_among(int64_t tensor_ranks) const {
  return heads % tensor_ranks == 0;
}

MixerCost LatentAttentionSpec::cost(int64_t hidden) const {
  const int64_t queries = heads * (plain_dim + rope_dim);
  const int64_t weights = (query_rank > 0 ? query_rank * (hidden + queries) : hidden * queries) +
                          (kv_rank + rope_dim + heads * value_dim) * hidden +
                          kv_rank * heads * (plain_dim + value_dim);
  return {.weights = weights,
          .per_token = weights,
          .per_pair = 2 * std::max(queries, heads * value_dim)};
}

std::string LatentAttentionSpec::summary() const {
  return cat(heads, " heads of ", plain_dim + rope_dim);
}

}  // namespace trimtab
