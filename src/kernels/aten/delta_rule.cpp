// The delta rule, in the letters of ops/kinds/delta_rule.h. A GPU's host never learns where a row
// ends, so chunks are cut from the packed tokens, and a row's first token has a decay of exactly 0.
// A span of chunks is worked on at once, for all heads. Only the state goes from chunk to chunk, in
// three calls each.

#include "ops/kinds/delta_rule.h"

#include <ATen/ops/bmm.h>
#include <ATen/ops/linalg_solve_triangular.h>
#include <ATen/ops/mul.h>
#include <ATen/ops/sum.h>

#include <cmath>

#include "kernels/aten/tensors.h"

namespace trimtab::aten {
namespace {

using at::Tensor;

constexpr int64_t kChunk = ops::DeltaRuleShape::kChunk;

Tensor product(Tensor out, const Tensor& a, const Tensor& b) { return at::bmm_out(out, a, b); }
Tensor times(Tensor out, const Tensor& a, const Tensor& b) { return at::mul_out(out, a, b); }
Tensor row_sums(Tensor out, const Tensor& terms) {
  return at::sum_out(out, terms, 2, /*keepdim=*/true);
}

/// Its tensors are [chunks times heads, tokens of a chunk, width].
template <class Call>
class Span {
 public:
  Span(const Call& call, int64_t first, int64_t most)
      : call_(call),
        shape_(ops::DeltaRuleShape::of(call)),
        first_(first),
        tokens_(std::min(most, call.q.rows - first)),
        chunks_(ceil_div(tokens_, kChunk)) {}

  /// Before the first chunk, and after each.
  [[nodiscard]] Tensor states() const { return states_at(0); }

  /// Solves for U, and takes the state from the first of `states` to the last.
  void run_states() {
    k_ = read(call_.k, shape_.group, tile(shape_.key_dim));
    beta_ = read(call_.beta, 1, tile(1));
    from_start_ = read(call_.log_decay, 1, tile(1));
    for_chunks(call_.positions, 1, from_start_, [](const Tensor& own, const Tensor& positions) {
      own.masked_fill_(positions.eq(0), -INFINITY);
    });
    // Each is a sum of its own, as differences of running sums would mix rows, and round.
    decays_ = tile(kChunk).copy_(from_start_).tril_(-1).cumsum_(1).exp_().tril_();
    from_start_.cumsum_(1).exp_();
    a_ = product(tile(kChunk), k_, k_.mT()).mul_(decays_).mul_(beta_).tril_(-1);
    inverse_ = tile(kChunk).zero_();
    inverse_.diagonal(0, 1, 2).fill_(1);
    at::linalg_solve_triangular_out(inverse_, a_, inverse_, /*upper=*/false, /*left=*/true,
                                    /*unitriangular=*/true);
    // U = inverse beta V - W S
    spare_values_ = read(call_.v, 1, tile(shape_.value_dim)).mul_(beta_);
    u_ = product(tile(shape_.value_dim), inverse_, spare_values_);
    decayed_keys_ = times(tile(shape_.key_dim), k_, beta_).mul_(from_start_);
    w_ = product(tile(shape_.key_dim), inverse_, decayed_keys_);
    times(decayed_keys_, k_, to_end());
    const Tensor all = states();
    for (int64_t c = 0; c < chunks_; ++c) {
      of_chunk(u_, c).baddbmm_(of_chunk(w_, c), of_chunk(all, c), 1, -1);
      times(of_chunk(all, c + 1), of_chunk(all, c), of_chunk(whole_decay(), c))
          .baddbmm_(of_chunk(decayed_keys_, c).mT(), of_chunk(u_, c));
    }
  }

  [[nodiscard]] Tensor last_state() const { return of_chunk(states(), chunks_); }

  void write_output() {
    read_queries();
    product(spare_values_, q_, before(states())).mul_(from_start_).baddbmm_(weights_, u_);
    write(call_.out, 1, spare_values_);
  }

  /// `dstate` is the gradient of the last state, and becomes that of the first.
  void backward(const Tensor& dstate) {
    read_queries();
    const Tensor dout = read(call_.dout, 1, tile(shape_.value_dim));
    const Tensor z = times(tile(shape_.value_dim), dout, from_start_);
    const Tensor du = product(spare_values_, weights_.mT(), dout);
    const Tensor dstates = states_at(1);
    product(before(dstates), q_.mT(), z);
    of_chunk(dstates, chunks_).copy_(dstate);
    for (int64_t c = chunks_; c-- > 0;) {
      const Tensor next = of_chunk(dstates, c + 1);
      of_chunk(du, c).baddbmm_(of_chunk(decayed_keys_, c), next);
      of_chunk(dstates, c)
          .addcmul_(next, of_chunk(whole_decay(), c))
          .baddbmm_(of_chunk(w_, c).mT(), of_chunk(du, c), 1, -1);
    }
    dstate.copy_(of_chunk(dstates, 0));

    // From here on, tensors that have served give their room to others.
    const Tensor spare_keys = decayed_keys_;
    const Tensor sums = tile(1);
    const Tensor dq = product(w_, z, before(states()).mT());
    const Tensor dfrom_start = row_sums(tile(1), times(spare_keys, dq, q_));
    product(z, inverse_.mT(), du);
    write(call_.dlog_beta, 1, row_sums(sums, times(du, z, u_)));
    const Tensor dweights = product(inverse_, dout, u_.mT());
    const Tensor da = product(tile(kChunk), z, u_.mT()).neg_();
    const Tensor dpairs = weights_.mul_(dweights).addcmul_(a_, da);  // of D's logarithms
    write(call_.dq, shape_.group, dq.baddbmm_(dweights.mul_(decays_), k_));
    write(call_.dv, 1, z.mul_(beta_));

    const Tensor dk = product(w_, z.mul_(from_start_).neg_(), before(states()).mT());
    dfrom_start.add_(row_sums(sums, times(spare_keys, dk, k_)));
    dk.add_(product(spare_keys, u_, after(dstates).mT()).mul_(to_end()));
    dpairs.narrow(1, kChunk - 1, 1).add_(row_sums(sums, spare_keys.mul_(k_)).mT());
    da.mul_(decays_).mul_(beta_).tril_(-1);
    dk.baddbmm_(dweights.mT(), q_).baddbmm_(da, k_).baddbmm_(da.mT(), k_);
    write(call_.dk, shape_.group, dk);

    const Tensor of_whole = sums.flatten().narrow(0, 0, batch()).view({-1, 1, 1});
    row_sums(of_whole, before(states()).mul_(after(dstates)).view({batch(), 1, -1}));
    dfrom_start.narrow(1, kChunk - 1, 1).addcmul_(of_whole, whole_decay());
    // A token's decay is a factor in each pair that lies across it.
    const Tensor& across = da.zero_();
    across.narrow(2, 1, kChunk - 1).copy_(dpairs.cumsum_(2).narrow(2, 0, kChunk - 1));
    write(call_.dlog_decay, 1, row_sums(sums, across.add_(dfrom_start).tril_().mT()));
  }

 private:
  [[nodiscard]] int64_t batch() const { return chunks_ * shape_.heads; }

  /// The next of the scratch.
  Tensor tile(int64_t width) {
    const int64_t size = batch() * kChunk * width;
    used_ += size;
    return tensor(call_.scratch.tiles.matrix(1, used_))
        .narrow(1, used_ - size, size)
        .view({batch(), kChunk, width});
  }
  [[nodiscard]] Tensor states_at(int64_t index) const {
    const int64_t count = batch() + shape_.heads;
    return tensor(call_.scratch.states.matrix((index + 1) * count, shape_.state()))
        .narrow(0, index * count, count)
        .view({count, shape_.key_dim, shape_.value_dim});
  }
  [[nodiscard]] Tensor of_chunk(const Tensor& all, int64_t chunk) const {
    return all.narrow(0, chunk * shape_.heads, shape_.heads);
  }
  [[nodiscard]] Tensor before(const Tensor& all) const { return all.narrow(0, 0, batch()); }
  [[nodiscard]] Tensor after(const Tensor& all) const {
    return all.narrow(0, shape_.heads, batch());
  }
  [[nodiscard]] Tensor to_end() const { return decays_.narrow(1, kChunk - 1, 1).mT(); }
  [[nodiscard]] Tensor whole_decay() const { return from_start_.narrow(1, kChunk - 1, 1); }

  /// Calls body(own, operand's) with the whole chunks, and with what there is of a last one. Both
  /// are [chunks, tokens, the operand's heads, `group` of own heads for each, width].
  void for_chunks(const Matrix& operand, int64_t group, const Tensor& own, const auto& body) const {
    const Tensor by_token =
        own.view({chunks_, -1, group, kChunk, own.size(2)}).permute({0, 3, 1, 2, 4});
    const int64_t whole = tokens_ / kChunk;
    const auto part = [&](int64_t chunk, int64_t chunks, int64_t tokens) {
      if (chunks * tokens == 0) return;
      body(by_token.narrow(0, chunk, chunks).narrow(1, 0, tokens),
           tensor(operand.row_block(first_ + chunk * kChunk, chunks * tokens))
               .unflatten(1, {-1, 1, own.size(2)})
               .unflatten(0, {chunks, tokens}));
    };
    part(0, whole, kChunk);
    part(whole, 1, tokens_ % kChunk);
  }

  /// Zeros fill the last chunk, and leave the state as it is.
  [[nodiscard]] Tensor read(const Matrix& operand, int64_t group, const Tensor& own) const {
    if (tokens_ % kChunk != 0) of_chunk(own, chunks_ - 1).zero_();
    for_chunks(operand, group, own, [](const Tensor& to, const Tensor& from) { to.copy_(from); });
    return own;
  }

  /// Sums each group, in its first member.
  void write(const Matrix& operand, int64_t group, const Tensor& own) const {
    for_chunks(operand, group, own, [=](const Tensor& from, const Tensor& to) {
      for (int64_t i = 1; i < group; ++i) from.narrow(3, 0, 1).add_(from.narrow(3, i, 1));
      to.copy_(from.narrow(3, 0, 1));
    });
  }

  void read_queries() {
    q_ = read(call_.q, shape_.group, tile(shape_.key_dim));
    weights_ = product(tile(kChunk), q_, k_.mT()).mul_(decays_);
  }

  const Call& call_;
  ops::DeltaRuleShape shape_;
  int64_t first_;
  int64_t tokens_;
  int64_t chunks_;
  int64_t used_ = 0;
  Tensor q_;
  Tensor k_;
  Tensor beta_;
  Tensor from_start_;  ///< c.
  Tensor decays_;      ///< D.
  Tensor a_;
  Tensor inverse_;  ///< Of I + A.
  Tensor weights_;  ///< D Q K'.
  Tensor u_;
  Tensor w_;
  Tensor decayed_keys_;
  Tensor spare_values_;
};

/// As many as the plan has made room for.
int64_t span_tokens(const auto& call, int64_t copies) {
  const auto shape = ops::DeltaRuleShape::of(call);
  return (call.scratch.states.floats / (copies * shape.heads * shape.state()) - 1) * kChunk;
}

/// Sets a state to an operand, or to zeros if that is left out.
Tensor set_to(const Tensor& state, const Matrix& given) {
  return given ? state.copy_(tensor(given).view_as(state)) : state.zero_();
}

void delta_rule(const CallOf<ops::DeltaRule>& call) {
  const int64_t most = span_tokens(call, 1);
  Tensor carried;
  for (int64_t first = 0; first < call.q.rows; first += most) {
    Span span(call, first, most);
    const Tensor start = span.states().narrow(0, 0, call.beta.cols);
    first == 0 ? set_to(start, call.first_state) : start.copy_(carried);
    span.run_states();
    span.write_output();
    carried = span.last_state();
  }
  if (call.last_state) tensor(call.last_state).view_as(carried).copy_(carried);
}

void delta_rule_backward(const CallOf<ops::DeltaRuleBackward>& call) {
  if (call.q.rows == 0) return;
  const int64_t most = span_tokens(call, 2);
  const int64_t spans = ceil_div(call.q.rows, most);
  const auto shape = ops::DeltaRuleShape::of(call);
  // The state after each span but the last, whose place the state's gradient takes.
  const Tensor kept = tensor(call.scratch.history.matrix(spans * shape.heads, shape.state()))
                          .view({spans, shape.heads, shape.key_dim, shape.value_dim});
  const auto run = [&](int64_t i) {
    Span span(call, i * most, most);
    const Tensor start = span.states().narrow(0, 0, shape.heads);
    i == 0 ? set_to(start, call.first_state) : start.copy_(kept[i - 1]);
    span.run_states();
    return span;
  };
  for (int64_t i = 0; i + 1 < spans; ++i) kept[i].copy_(run(i).last_state());
  const Tensor dstate = set_to(kept[spans - 1], call.dstate);
  for (int64_t i = spans; i-- > 0;) run(i).backward(dstate);
  if (call.dstate) tensor(call.dstate).view_as(dstate).copy_(dstate);
}

void delta_gates(const CallOf<ops::DeltaGates>& call) {
  for_row_blocks(call.scratch.first, call.a, [&](const auto& block) {
    const Tensor x = widened(block(call.a), call.scratch.first).add_(tensor(call.bias));
    const Tensor out = tensor(block(call.log_decay)).copy_(x).abs_().neg_().exp_().log1p_();
    out.add_(x.clamp_min_(0)).mul_(widened(call.log_rate, call.scratch.second).exp_().neg_());
    tensor(block(call.beta)).copy_(tensor(block(call.b))).sigmoid_();
  });
}

void delta_gates_backward(const CallOf<ops::DeltaGatesBackward>& call) {
  for_row_blocks(call.scratch.first, call.a, [&](const auto& block) {
    const auto wide = [&](const Matrix& in) { return widened(block(in), call.scratch.first); };
    const Tensor d = tensor(block(call.dlog_decay));
    tensor(block(call.db))
        .copy_(wide(call.b).neg_().sigmoid_().mul_(tensor(block(call.dlog_beta))));
    const Tensor da = wide(call.a).add_(tensor(call.bias)).sigmoid_().mul_(d);
    tensor(block(call.da))
        .copy_(da.mul_(widened(call.log_rate, call.scratch.second).exp_().neg_()));
    if (call.dbias) tensor(call.dbias).add_(consume_column_sums(da));
    if (call.dlog_rate)
      tensor(call.dlog_rate).add_(consume_column_sums(wide(call.log_decay).mul_(d)));
  });
}

}  // namespace

void add_delta_rule_kernels(KernelSet& set) {
  set.add<ops::DeltaGates>(delta_gates);
  set.add<ops::DeltaGatesBackward>(delta_gates_backward);
  set.add<ops::DeltaRule>(delta_rule);
  set.add<ops::DeltaRuleBackward>(delta_rule_backward);
}

}  // namespace trimtab::aten
