#include "model/mixers/mlp.h"

#include "core/text.h"
#include "model/linear.h"
#include "model/module_builder.h"
#include "ops/kinds/gelu.h"
#include "ops/kinds/swiglu.h"

namespace trimtab {
namespace {

class Mlp final : public Mixer {
 public:
  Mlp(const MlpSpec& spec, ModuleBuilder& modules, const std::string& prefix)
      : prefix_(prefix),
        gated_(spec.activation == Activation::SwiGlu),
        gelu_{spec.activation == Activation::GeluByTanh} {
    const Span wide = modules.cut(spec.intermediate);
    std::vector<LinearModule> widening;
    if (gated_) widening.push_back({prefix + spec.names.gate, {wide}});
    widening.push_back({prefix + spec.names.up, {wide}});
    in_ = modules.from_stream(prefix + "mlp_in", widening, spec.bias);
    down_ = modules.to_stream(prefix + "down", prefix + spec.names.down, wide, spec.bias);
  }

  Mixed forward(Pass& pass, const View& x, const View& residual) const override {
    const LinearResult wide = linear_forward(pass, in_, x);
    const LinearResult out = linear_forward(pass, down_, activate(pass, wide.y), residual);
    return {out.y, [this, &pass, wide, out](const View& dy, const Mixed::Input& input) {
              // The activation is cheap, so its output was not kept.
              const View dactivated =
                  linear_backward(pass, down_, activate(pass, wide.y), out.reduced, dy);
              activate_backward(pass, wide.y, dactivated);
              return linear_backward(pass, in_, input(), wide.reduced, wide.y);
            }};
  }

  [[nodiscard]] bool looks_back() const override { return false; }

 private:
  View activate(Pass& pass, const View& in) const {
    const View out = pass.builder.activation(prefix_ + (gated_ ? "swiglu" : "gelu"), pass.dtype,
                                             in.rows, in.cols / (gated_ ? 2 : 1));
    if (gated_) {
      pass.builder.emit<ops::SwiGlu>({.gate_up = in, .out = out});
    } else {
      pass.builder.emit<ops::Gelu>({.in = in, .out = out}, gelu_);
    }
    return out;
  }

  /// Replaces `in` by its gradient.
  void activate_backward(Pass& pass, const View& in, const View& dout) const {
    if (gated_) {
      pass.builder.emit<ops::SwiGluBackward>({.gate_up = in, .dout = dout});
    } else {
      pass.builder.emit<ops::GeluBackward>({.in = in, .dout = dout}, gelu_);
    }
  }

  std::string prefix_;
  bool gated_;
  GeluAttrs gelu_;
  Linear in_;  ///< The gate, if there is one, and up.
  Linear down_;
};

}  // namespace

std::unique_ptr<Mixer> MlpSpec::build(ModuleBuilder& modules, const std::string& prefix) const {
  return std::make_unique<Mlp>(*this, modules, prefix);
}

bool MlpSpec::divides_among(int64_t tensor_ranks) const { return tensor_ranks <= intermediate; }

MixerCost MlpSpec::cost(int64_t hidden) const {
  const int64_t weights = (activation == Activation::SwiGlu ? 3 : 2) * intermediate * hidden;
  return {.weights = weights, .per_token = weights};
}

std::string MlpSpec::summary() const { return cat("an MLP of ", intermediate); }

}  // namespace trimtab
