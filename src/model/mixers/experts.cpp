#include "model/mixers/experts.h"

#include "core/text.h"
#include "model/expert_group.h"
#include "model/expert_linear.h"
#include "model/norm.h"
#include "model/supervised.h"
#include "model/tensor_group.h"
#include "ops/kinds/residual.h"

namespace trimtab {
namespace {

void add_to(Pass& pass, const View& x, const View& addend) {
  if (addend) pass.builder.emit<ops::Residual>({.x = x, .addend = addend});
}

/// It takes all tokens even in the last layer, since they all count in the balancing loss.
class Experts final : public Mixer {
 public:
  Experts(const ExpertsSpec& spec, ModuleBuilder& modules, const std::string& prefix)
      : spec_(spec), prefix_(prefix), router_(spec.router, modules, prefix) {
    if (!spec.norm.empty()) norm_ = modules.norm(prefix + spec.norm, /*partial=*/true);
    if (spec.shared) shared_ = spec.shared->build(modules, prefix);
    std::tie(in_, down_) = modules.experts(prefix + spec.module, spec.intermediate, spec.bias);
  }

  Mixed forward(Pass& pass, const View& x, const Onto& onto) const override {
    const Router::Routed routed = router_.forward(pass, x);
    const Mixed shared = shared_ ? shared_->forward(pass, x, {}) : Mixed{};
    Saved saved{dispatch(pass, gather_for_experts(pass, routed.weights))};
    saved.wide = expert_forward(pass, in_, saved.rows, by_token(pass, normed(pass, x).y));
    saved.out = expert_forward(pass, down_, saved.rows, {activate(pass, saved)});
    add_weighted_bias(pass, down_, saved.rows, saved.out.y);
    const View sum = sum_tokens(pass, combine(pass, saved.rows, saved.out.y).first);
    add_to(pass, sum, shared.y);
    const View y = with_rows_of(pass, sum, onto.stream);
    add_to(pass, y, onto.addend());

    return {y, [=, this, &pass](const View& doutput, const Mixed::Input& input) {
              const View dy = with_rows_of(pass, doutput, sum);
              const View dsorted = back_to_wide(pass, saved, gather_tokens(pass, dy));
              const View again = input();
              const Normed read = normed(pass, again);
              const View drouted = expert_backward(pass, in_, saved.rows, by_token(pass, read.y),
                                                   saved.wide.adapted, {saved.wide.y});
              auto [dx, dweights] = combine(pass, saved.rows, drouted, dsorted);
              if (norm_) dx = norm_backward(pass, *norm_, again, read.rstd, dx, {});
              add_to(pass, dx, routed.backward(dweights, again));
              dx = sum_tokens(pass, dx);
              if (shared_) add_to(pass, dx, shared.backward(dy, [&] { return again; }));
              return dx;
            }};
  }

 private:
  struct Saved {
    Dispatched rows;
    LinearResult wide = {};
    LinearResult out = {};
  };

  [[nodiscard]] Normed normed(Pass& pass, const View& x) const {
    return norm_ ? norm_forward(pass, *norm_, x) : Normed{x, {}};
  }

  static ExpertRows by_token(Pass& pass, const View& x) {
    return {gather_for_experts(pass, x), /*by_token=*/true};
  }

  /// There is room for every token to take all that it can of the rank's experts.
  Dispatched dispatch(Pass& pass, const View& weights) const {
    const Partition& partition = pass.model.partition;
    const int64_t own = spec_.count / (int64_t{partition.tensor_ranks} * partition.expert_ranks);
    const int64_t top_k = spec_.router.route.top_k;
    const int64_t slots = std::min(top_k, own);
    const Dispatched rows{pass.room(prefix_ + "offsets", DType::I32, {1}, own + 1),
                          pass.room(prefix_ + "routed_tokens", DType::I32, weights.rows, slots),
                          pass.room(prefix_ + "routed_weights", DType::F32, weights.rows, slots),
                          pass.room(prefix_ + "places", DType::I32, weights.rows, spec_.count),
                          static_cast<double>(top_k) / static_cast<double>(spec_.count)};
    pass.builder.emit<ops::Dispatch>({.weights = weights,
                                      .offsets = rows.offsets,
                                      .tokens = rows.tokens,
                                      .sorted = rows.sorted,
                                      .places = rows.places},
                                     {}, {.cut = own < spec_.count ? spec_.count : 0});
    return rows;
  }

  /// The tensor group's term for the rank's own tokens: of the rows, and of any numbers of theirs.
  std::pair<View, View> combine(Pass& pass, const Dispatched& rows, const View& routed,
                                const View& sorted = {}) const {
    const View out =
        pass.room(prefix_ + "combined", routed.dtype, routed.rows, routed.cols / rows.sorted.cols);
    const View unsorted =
        sorted ? pass.room(prefix_ + "dweights", DType::F32, routed.rows, spec_.count) : View{};
    pass.builder.emit<ops::Combine>({.rows = routed,
                                     .places = rows.places,
                                     .sorted = sorted,
                                     .out = out,
                                     .unsorted = unsorted});
    return {sum_from_experts(pass, out), sorted ? sum_from_experts(pass, unsorted) : View{}};
  }

  /// With the rows' weights, which so need no pass over the outputs.
  View activate(Pass& pass, const Saved& saved) const {
    const View& wide = saved.wide.y;
    const View out = pass.room(prefix_ + "experts_activated", wide.dtype, wide.rows, wide.cols / 2);
    pass.builder.emit<ops::ExpertActivation>(
        {.gate_up = wide, .sorted = saved.rows.sorted, .offsets = saved.rows.offsets, .out = out},
        spec_.activation);
    return out;
  }

  /// Replaces `saved.wide.y` by its gradient, and returns that of the rows' weights.
  View back_to_wide(Pass& pass, const Saved& saved, const View& doutput) const {
    const Dispatched& rows = saved.rows;
    const ExpertRows dy = by_token(pass, doutput);
    const View dactivated =
        expert_backward(pass, down_, rows, {activate(pass, saved)}, saved.out.adapted, dy);
    const View dsorted =
        pass.room(prefix_ + "drouted_weights", DType::F32, rows.sorted.rows, rows.sorted.cols);
    pass.builder.emit<ops::ExpertActivationBackward>({.gate_up = saved.wide.y,
                                                      .sorted = rows.sorted,
                                                      .offsets = rows.offsets,
                                                      .dout = dactivated,
                                                      .dsorted = dsorted},
                                                     spec_.activation);
    weighted_bias_backward(pass, down_, rows, dy.values, dsorted);
    return dsorted;
  }

  ExpertsSpec spec_;
  std::string prefix_;
  Router router_;
  std::optional<Norm> norm_;
  std::unique_ptr<Mixer> shared_;
  ExpertLinear in_;  ///< The gate and up.
  ExpertLinear down_;
};

}  // namespace

std::unique_ptr<Mixer> ExpertsSpec::build(ModuleBuilder& modules, const std::string& prefix) const {
  return std::make_unique<Experts>(*this, modules, prefix);
}

bool ExpertsSpec::divides_among(int64_t tensor_ranks) const {
  return count % tensor_ranks == 0 && (!shared || shared->divides_among(tensor_ranks));
}

MixerCost ExpertsSpec::cost(int64_t hidden) const {
  const int64_t one = 3 * intermediate * hidden;
  MixerCost cost{.weights = count * (one + hidden),
                 .per_token = router.route.top_k * one + count * hidden};
  if (shared) cost += shared->cost(hidden);
  return cost;
}

std::string ExpertsSpec::summary() const { return cat(count, " experts of ", intermediate); }

}  // namespace trimtab
