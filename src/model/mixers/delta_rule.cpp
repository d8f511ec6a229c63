#include "model/mixers/delta_rule.h"

#include <cmath>

#include "core/text.h"
#include "model/cache.h"
#include "model/linear.h"
#include "model/long_row.h"
#include "model/mixers/convolution.h"
#include "model/module_builder.h"
#include "model/norm.h"
#include "model/sequences.h"
#include "ops/kinds/activation.h"
#include "ops/kinds/cache.h"
#include "ops/kinds/delta_rule.h"

namespace trimtab {
namespace {

/// Gives a head the length `length`, as an RMSNorm whose epsilon is added to the sum of squares.
HeadNorm to_length(int64_t width, double length) {
  const auto channels = static_cast<double>(width);
  return {width, static_cast<float>(1e-6 / channels),
          static_cast<float>(length / std::sqrt(channels))};
}

/// Of all that lies between its projections, only the rule's result is kept for the backward.
class DeltaRule final : public Mixer {
 public:
  DeltaRule(const DeltaRuleSpec& spec, ModuleBuilder& modules, const std::string& module)
      : prefix_(module + "."),
        key_dim_(spec.key_dim),
        heads_(modules.cut(spec.value_heads).size),
        key_width_(modules.cut(spec.key_heads).size * spec.key_dim),
        value_width_(heads_ * spec.value_dim),
        unit_norms_{to_length(key_dim_, 1 / std::sqrt(key_dim_)), to_length(key_dim_, 1)} {
    using Kind = Initialiser::Kind;
    const int64_t keys = spec.key_heads * spec.key_dim;
    const int64_t values = spec.value_heads * spec.value_dim;
    log_rate_ = {modules.cut_vector(module, "A_log", spec.value_heads, {Kind::Uniform, 2})};
    time_bias_ = {modules.cut_vector(module, "dt_bias", spec.value_heads, {Kind::Constant, 1})};
    convolution_ = {modules.filters(prefix_ + "conv1d", {keys, keys, values}, spec.taps)};
    norm_ = modules.head_norm(prefix_ + "norm", spec.value_dim, /*offset=*/0);
    in_ = modules.from_stream(prefix_ + "in",
                              {modules.in_runs(prefix_ + "in_proj_qkv", {keys, keys, values}),
                               modules.in_runs(prefix_ + "in_proj_z", {values}),
                               modules.in_runs(prefix_ + "in_proj_b", {spec.value_heads}),
                               modules.in_runs(prefix_ + "in_proj_a", {spec.value_heads})},
                              /*bias=*/false);
    out_ = modules.to_stream(prefix_ + "out", prefix_ + "out_proj", modules.cut(values),
                             /*bias=*/false);
  }

  Mixed forward(Pass& pass, const View& x, const Onto& onto) const override {
    const LinearResult wide = linear_forward(pass, in_, x);
    const Prepared in = prepare(pass, by_sequence(pass, wide.y));
    const View of_sequences = pass.builder.activation_like(prefix_ + "result", in.v);
    if (pass.generates()) {
      pass.builder.emit<ops::DeltaStep>(
          {in.q, in.k, in.v, in.log_decay, in.beta, pass.inputs.positions, pass.cache.slots,
           slot_states(pass, prefix_ + "rule", key_dim_ * value_width_), of_sequences},
          {key_dim_});
    } else {
      const View first = first_state(pass);
      const View last = first ? pass.beside(first, ".last") : View{};
      pass.builder.emit<ops::DeltaRule>(
          {in.q, in.k, in.v, in.log_decay, in.beta, pass.inputs.sequence_positions,
           pass.inputs.sequence_ends, of_sequences, first, last},
          attrs(pass));
      if (last) pass.long_row->keep_state(last);
    }
    const View result = by_token(pass, of_sequences);
    const LinearResult out = linear_forward(pass, out_, finish(pass, wide.y, result).gated, onto);
    return {out.y, [this, &pass, wide, result, out](const View& dy, const Mixed::Input& input) {
              const View dwide = pass.beside(wide.y, ".gradient");
              const Finished end = finish(pass, wide.y, result);
              const View d = linear_backward(pass, out_, end.gated, out.adapted, dy);
              pass.builder.emit<ops::ActivateBackward>(
                  {.in = z(wide.y), .up = end.normed, .dout = d, .din = z(dwide), .dup = d});
              const View dresult = pass.beside(result, ".gradient");
              norm_heads_backward(pass, norm_, end.saved, d, dresult);
              const View dall = room_by_sequence(pass, dwide);
              rule_backward(pass, by_sequence(pass, wide.y), by_token_backward(pass, dresult),
                            dall);
              for (const auto part : {&DeltaRule::qkv, &DeltaRule::b, &DeltaRule::a})
                sum_copies(pass, (this->*part)(dall), (this->*part)(dwide));
              return linear_backward(pass, in_, input(), wide.adapted, dwide);
            }};
  }

 private:
  /// What the rule reads, and how that came about.
  struct Prepared {
    View convolved;
    std::array<NormedHeads, 2> normed;
    View q;
    View k;
    View v;
    View log_decay;
    View beta;
  };

  struct Finished {
    NormedHeads saved;
    View normed;
    View gated;
  };

  // The projection's outputs. The first two also serve for what lies side by side as they do.
  [[nodiscard]] View of_keys(const View& wide, int64_t which) const {
    return wide.columns(which * key_width_, key_width_);
  }
  [[nodiscard]] View v(const View& wide) const {
    return wide.columns(2 * key_width_, value_width_);
  }
  [[nodiscard]] View qkv(const View& wide) const {
    return wide.columns(0, 2 * key_width_ + value_width_);
  }
  [[nodiscard]] View z(const View& wide) const {
    return wide.columns(qkv(wide).cols, value_width_);
  }
  [[nodiscard]] View b(const View& wide) const {
    return wide.columns(wide.cols - 2 * heads_, heads_);
  }
  [[nodiscard]] View a(const View& wide) const { return wide.columns(wide.cols - heads_, heads_); }

  [[nodiscard]] DeltaRuleAttrs attrs(const Pass& pass) const {
    const int64_t round = pass.inputs.sequence_positions.rows.capacity;
    return {key_dim_, pass.long_row == nullptr ? pass.longest_sequence : round};
  }

  [[nodiscard]] View first_state(const Pass& pass) const {
    return pass.long_row == nullptr ? View{} : pass.long_row->first_state(key_dim_ * value_width_);
  }

  View per_head(Pass& pass, const char* name) const {
    return pass.builder.activation(prefix_ + name, DType::F32, pass.inputs.sequence_positions.rows,
                                   heads_);
  }

  Prepared prepare(Pass& pass, const View& wide) const {
    Prepared in{.convolved = convolution_.forward(pass, qkv(wide)),
                .q = pass.beside(of_keys(wide, 0), ".q"),
                .k = pass.beside(of_keys(wide, 1), ".k"),
                .log_decay = per_head(pass, "log_decay"),
                .beta = per_head(pass, "beta")};
    const View activated = pass.beside(in.convolved, ".activated");
    pass.builder.emit<ops::Activate>({.in = in.convolved, .out = activated});
    in.normed = {norm_heads(pass, unit_norms_[0], of_keys(activated, 0), in.q),
                 norm_heads(pass, unit_norms_[1], of_keys(activated, 1), in.k)};
    in.v = v(activated);
    pass.builder.emit<ops::DeltaGates>({a(wide), b(wide), pass.weights.value(log_rate_),
                                        pass.weights.value(time_bias_), in.log_decay, in.beta});
    return in;
  }

  Finished finish(Pass& pass, const View& wide, const View& result) const {
    const View normed = pass.beside(result, ".normed");
    const Finished end{norm_heads(pass, norm_, result, normed), normed,
                       pass.beside(result, ".gated")};
    pass.builder.emit<ops::Activate>({.in = z(wide), .up = normed, .out = end.gated});
    return end;
  }

  /// Writes all of `dwide` but for z.
  void rule_backward(Pass& pass, const View& wide, const View& dresult, const View& dwide) const {
    const Prepared in = prepare(pass, wide);
    const View dqkv = pass.beside(in.convolved, ".gradient");
    const View dq = pass.beside(in.q, ".gradient");
    const View dk = pass.beside(in.k, ".gradient");
    const View dlog_decay = per_head(pass, "dlog_decay");
    const View dlog_beta = per_head(pass, "dlog_beta");
    const View first = first_state(pass);
    pass.builder.emit<ops::DeltaRuleBackward>(
        {in.q, in.k, in.v, in.log_decay, in.beta, pass.inputs.sequence_positions,
         pass.inputs.sequence_ends, dresult, dq, dk, v(dqkv), dlog_decay, dlog_beta, first,
         first ? pass.long_row->state_gradient(first.cols) : View{}},
        attrs(pass));
    pass.builder.emit<ops::DeltaGatesBackward>(
        {a(wide), b(wide), pass.weights.value(log_rate_), pass.weights.value(time_bias_),
         in.log_decay, dlog_decay, dlog_beta, a(dwide), b(dwide), pass.weights.gradient(log_rate_),
         pass.weights.gradient(time_bias_)});
    norm_heads_backward(pass, unit_norms_[0], in.normed[0], dq, of_keys(dqkv, 0));
    norm_heads_backward(pass, unit_norms_[1], in.normed[1], dk, of_keys(dqkv, 1));
    pass.builder.emit<ops::ActivateBackward>({.in = in.convolved, .dout = dqkv, .din = dqkv});
    convolution_.backward(pass, qkv(wide), dqkv, qkv(dwide));
  }

  std::string prefix_;
  int64_t key_dim_;
  int64_t heads_;  ///< Of values, on this rank, as the next two are.
  int64_t key_width_;
  int64_t value_width_;
  std::array<HeadNorm, 2> unit_norms_;  ///< Of the queries, and of the keys.
  Fused log_rate_;
  Fused time_bias_;
  Convolution convolution_;
  HeadNorm norm_;
  Linear in_;
  Linear out_;
};

}  // namespace

std::unique_ptr<Mixer> DeltaRuleSpec::build(ModuleBuilder& modules,
                                            const std::string& prefix) const {
  return std::make_unique<DeltaRule>(*this, modules, prefix + name);
}

MixerCost DeltaRuleSpec::cost(int64_t hidden) const {
  const int64_t values = value_heads * value_dim;
  const int64_t weights = (2 * key_heads * key_dim + 3 * values + 2 * value_heads) * hidden;
  return {.weights = weights,
          .per_token = weights + 3 * values * (key_dim + ops::DeltaRuleShape::kChunk)};
}

std::string DeltaRuleSpec::summary() const {
  return cat(value_heads, " linear heads of ", value_dim);
}

}  // namespace trimtab
