#pragma once

#include <cmath>

#include "kernels/check/catalog.h"
#include "ops/kinds/delta_rule.h"

namespace trimtab::checks {

inline void delta_gates(Formula& f) {
  const Exact x = f.in("a") + f.in("bias");
  const Exact rate = exp(f.in("log_rate")) * -1;
  if (f.is<ops::DeltaGates>()) {
    f.write("log_decay", rate * softplus(x));
    f.write("beta", sigmoid(f.in("b")));
    return;
  }
  const Exact da = f.in("dlog_decay") * rate * sigmoid(x);
  f.write("da", da);
  f.write("db", f.in("dlog_beta") * sigmoid(f.in("b") * -1));
  if (f.has("dbias")) f.add_to("dbias", Terms::rows_of(da));
  if (f.has("dlog_rate"))
    f.add_to("dlog_rate", Terms::rows_of(f.in("dlog_decay") * f.in("log_decay")));
}

/// The rule token by token, as it is defined. Each vector is [value heads, 1, width].
class Recurrence {
 public:
  explicit Recurrence(Formula& f)
      : f_(f), heads_(f.values("beta").size(1)), key_dim_(f.attrs<DeltaRuleAttrs>().key_dim) {
    const at::Tensor zeros = f.in("beta").value.new_zeros({heads_, key_dim_, width_of("v")});
    none_ = Exact::given(zeros);
  }

  void run() {
    Exact state = given("first_state");
    std::vector<Exact> outs;
    for (int64_t i = 0; i < f_.values("q").size(0); ++i) {
      const Exact decayed = starts_row(i) ? none_ : state * exp(at("log_decay", i));
      const Exact u = (at("v", i) - product(at("k", i), decayed)) * at("beta", i);
      state = decayed + at("k", i).transposed() * u;
      if (f_.is<ops::DeltaRule>()) {
        outs.push_back(product(at("q", i), state));
      } else {
        steps_.emplace_back(decayed, u);
      }
    }
    f_.write("last_state", state);
    f_.is<ops::DeltaRule>() ? write("out", outs) : backward();
  }

 private:
  void backward() {
    std::map<std::string_view, std::vector<Exact>> found;
    Exact dstate = given("dstate");
    for (int64_t i = std::ssize(steps_); i-- > 0;) {
      const auto& [decayed, u] = steps_.begin()[i];
      const Exact k = at("k", i);
      const Exact dout = at("dout", i);
      dstate = dstate + at("q", i).transposed() * dout;
      const Exact du = product(k, dstate);
      const Exact dv = du * at("beta", i);
      found["dq"].push_back(product(dout, (decayed + k.transposed() * u).transposed()));
      found["dk"].push_back(product(u, dstate.transposed()) - product(dv, decayed.transposed()));
      found["dv"].push_back(dv);
      found["dlog_beta"].push_back(row_sum(du * u));
      dstate = dstate - k.transposed() * dv;
      found["dlog_decay"].push_back(row_sum(row_sum(dstate * decayed).transposed()));
      dstate = starts_row(i) ? none_ : dstate * exp(at("log_decay", i));
    }
    f_.write("dstate", dstate);
    for (auto& [name, tokens] : found) {
      std::ranges::reverse(tokens);
      write(name, tokens);
    }
  }

  [[nodiscard]] Exact given(std::string_view name) const {
    return f_.has(name) ? Exact::given(f_.values(name).reshape_as(none_.value)) : none_;
  }

  static Exact product(const Exact& a, const Exact& b) { return Terms::of(a, b).total(); }

  [[nodiscard]] int64_t width_of(std::string_view name) const {
    const bool of_keys = name == "q" || name == "k" || name == "dq" || name == "dk";
    return of_keys ? key_dim_ : f_.values(name).size(1) / heads_;
  }
  [[nodiscard]] bool starts_row(int64_t i) const {
    return f_.values("positions")[i].item<int64_t>() == 0;
  }
  [[nodiscard]] Exact at(std::string_view name, int64_t i) const {
    const at::Tensor own = f_.values(name)[i].view({-1, 1, width_of(name)});
    return Exact::given(own.repeat_interleave(heads_ / own.size(0), 0));
  }
  /// Sums over the value heads that share a head of the operand.
  void write(std::string_view name, const std::vector<Exact>& tokens) {
    const int64_t own = f_.values(name).size(1) / width_of(name);
    f_.write(name, row_sum(joined(tokens, 1).moved([&](const at::Tensor& t) {
               return t.unflatten(0, {own, -1}).permute({2, 0, 3, 1});
             })));
  }

  Formula& f_;
  int64_t heads_;
  int64_t key_dim_;
  Exact none_;
  std::vector<std::pair<Exact, Exact>> steps_;  ///< Of each token: the decayed state, and u.
};

inline void delta_rule(Formula& f) { Recurrence(f).run(); }

inline void delta_rule_cases(Checker& c) {
  constexpr int64_t kHeads = 4;
  const int64_t key_dim = std::min<int64_t>(c.sizes.head_dim, 48);
  const Operand a = c.tokens(kHeads);
  const Operand b = c.tokens(kHeads);
  const Operand log_rate = c.fixed(1, kHeads);
  const Operand bias = c.fixed(1, kHeads);
  log_rate.values.sub_(2);
  Operand log_decay = c.per_token(kHeads);
  Operand beta = log_decay;
  const auto gates = c.run<ops::DeltaGates>({a, b, log_rate, bias, log_decay, beta});
  log_decay.values = gates.log_decay;
  beta.values = gates.beta;
  c.run<ops::DeltaGatesBackward>({a, b, log_rate, bias, log_decay, c.per_token(kHeads),
                                  c.per_token(kHeads), a, b, bias, log_rate});

  const Operand q = c.tokens(2 * key_dim);
  const Operand k = c.tokens(2 * key_dim);
  k.values.mul_(0.7 / std::sqrt(key_dim));  // a longer key than 1 would make the state grow
  const Operand v = c.tokens(kHeads * (key_dim / 2 + 2));
  const auto [positions, ends] = c.packed_rows();
  const DeltaRuleAttrs attrs{key_dim, c.sizes.tokens};
  c.run<ops::DeltaRule>({q, k, v, log_decay, beta, positions, ends, v}, attrs);
  c.run<ops::DeltaRuleBackward>(
      {q, k, v, log_decay, beta, positions, ends, c.tokens(v.values.size(1)), q, k, v, beta, beta},
      attrs);

  const auto [of_tile, end] = PackedRows::of({c.sizes.tokens});
  const Operand state = c.fixed(1, key_dim * v.values.size(1));
  for (const int first : {0, 7}) {
    of_tile.values.add_(first);
    c.run<ops::DeltaRule>({q, k, v, log_decay, beta, of_tile, end, v, state, state}, attrs);
    c.run<ops::DeltaRuleBackward>(
        {q, k, v, log_decay, beta, of_tile, end, c.tokens(v.values.size(1)), q, k, v, beta, beta,
         state, c.fixed(1, state.values.size(1))},
        attrs);
  }
}

inline OpChecks delta_rule_checks() {
  return {{{ops::DeltaGates::kName, delta_gates},
           {ops::DeltaGatesBackward::kName, delta_gates},
           {ops::DeltaRule::kName, delta_rule},
           {ops::DeltaRuleBackward::kName, delta_rule}},
          delta_rule_cases};
}

}  // namespace trimtab::checks
