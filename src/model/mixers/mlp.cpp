#include "model/mixers/mlp.h"

#include "core/text.h"
#include "model/linear.h"
#include "model/module_builder.h"
#include "model/tensor_group.h"
#include "ops/kinds/matmul.h"
#include "ops/kinds/residual.h"

namespace trimtab {
namespace {

class Mlp final : public Mixer {
 public:
  Mlp(const MlpSpec& spec, ModuleBuilder& modules, const std::string& prefix)
      : prefix_(prefix), gated_(!spec.names.gate.empty()), activation_{spec.activation} {
    const Span wide = modules.cut(spec.intermediate);
    std::vector<LinearModule> widening;
    if (gated_) widening.push_back({prefix + spec.names.gate, {wide}});
    widening.push_back({prefix + spec.names.up, {wide}});
    if (spec.names.gate == spec.names.up)
      widening = {modules.in_runs(prefix + spec.names.up, {spec.intermediate, spec.intermediate})};
    in_ = modules.from_stream(prefix + "mlp_in", widening, spec.bias);
    down_ = modules.to_stream(prefix + "down", prefix + spec.names.down, wide, spec.bias);
    if (spec.names.weigher.empty()) return;
    weigher_ = modules.from_stream(
        prefix + "weigher", {{prefix + spec.names.weigher, {Span{1}}, /*exact=*/true}}, false);
  }

  Mixed forward(Pass& pass, const View& x, const Onto& onto) const override {
    const LinearResult wide = linear_forward(pass, in_, x);
    if (weigher_) return weighted(pass, *weigher_, x, wide, onto);
    const LinearResult out = linear_forward(pass, down_, activate(pass, wide.y), onto);
    return {out.y, [this, &pass, wide, out](const View& dy, const Mixed::Input& input) {
              // The activation is cheap, so its output was not kept.
              const View dactivated =
                  linear_backward(pass, down_, activate(pass, wide.y), out.adapted, dy);
              activate_backward(pass, wide.y, dactivated);
              return linear_backward(pass, in_, input(), wide.adapted, wide.y);
            }};
  }

  [[nodiscard]] bool looks_back() const override { return false; }

 private:
  /// The weight goes on the intermediate channels, where every rank has all tokens.
  Mixed weighted(Pass& pass, const Linear& weigher, const View& x, const LinearResult& wide,
                 const Onto& onto) const {
    constexpr ActivationAttrs kSigmoid{Activation::Sigmoid};
    const LinearResult weight = linear_forward(pass, weigher, x);
    const auto ones = [this, &pass, wide] {
      const int64_t channels = halves(wide.y).first.cols;
      return pass.filled(pass.room(prefix_ + "ones", pass.dtype, {1}, channels), 1);
    };
    // The weight in each channel, the activation, and the result of the two.
    const auto inner = [=, this, &pass] {
      const View activated = activate(pass, wide.y);
      const std::array views{pass.beside(activated, ".weight"), activated,
                             pass.beside(activated, ".weighted")};
      pass.builder.emit<ops::Matmul>({.a = weight.y, .b = ones(), .out = views[0]});
      pass.builder.emit<ops::Activate>({.in = views[0], .up = activated, .out = views[2]},
                                       kSigmoid);
      return views;
    };
    const LinearResult out = linear_forward(pass, down_, inner().back(), onto);
    return {out.y, [=, this, &pass, &weigher](const View& dy, const Mixed::Input& input) {
              const auto [spread, activated, result] = inner();
              const View dresult = linear_backward(pass, down_, result, out.adapted, dy);
              pass.builder.emit<ops::ActivateBackward>(
                  {.in = spread, .up = activated, .dout = dresult, .din = spread, .dup = dresult},
                  kSigmoid);
              const View dweight = pass.beside(weight.y, ".gradient");
              pass.builder.emit<ops::Matmul>({.a = spread, .b = ones(), .out = dweight},
                                             {.transpose_b = true});
              activate_backward(pass, wide.y, dresult);
              const View again = input();
              const View dx = linear_backward_term(pass, in_, again, wide.adapted, wide.y);
              pass.builder.emit<ops::Residual>(
                  {.x = dx,
                   .addend = linear_backward_term(pass, weigher, again, weight.adapted, dweight)});
              return sum_tokens(pass, dx);
            }};
  }

  /// What the activation is of, and what it is multiplied by.
  [[nodiscard]] std::pair<View, View> halves(const View& wide) const {
    if (!gated_) return {wide, {}};
    return {wide.columns(0, wide.cols / 2), wide.columns(wide.cols / 2, wide.cols / 2)};
  }

  View activate(Pass& pass, const View& wide) const {
    const auto [in, up] = halves(wide);
    const View out = pass.builder.activation_like(prefix_ + "activated", in);
    pass.builder.emit<ops::Activate>({.in = in, .up = up, .out = out}, activation_);
    return out;
  }

  /// Replaces `wide` by its gradient.
  void activate_backward(Pass& pass, const View& wide, const View& dout) const {
    const auto [in, up] = halves(wide);
    pass.builder.emit<ops::ActivateBackward>(
        {.in = in, .up = up, .dout = dout, .din = in, .dup = up}, activation_);
  }

  std::string prefix_;
  bool gated_;
  ActivationAttrs activation_;
  Linear in_;  ///< The gate, if there is one, and up.
  Linear down_;
  std::optional<Linear> weigher_;
};

}  // namespace

std::unique_ptr<Mixer> MlpSpec::build(ModuleBuilder& modules, const std::string& prefix) const {
  return std::make_unique<Mlp>(*this, modules, prefix);
}

bool MlpSpec::divides_among(int64_t tensor_ranks) const { return tensor_ranks <= intermediate; }

MixerCost MlpSpec::cost(int64_t hidden) const {
  const int64_t weights = (names.gate.empty() ? 2 : 3) * intermediate * hidden;
  return {.weights = weights, .per_token = weights};
}

std::string MlpSpec::summary() const { return cat("an MLP of ", intermediate); }

}  // namespace trimtab
